-- Takes the options that would ask for whole GPUs out of srun, and keeps what they mean. A step's tasks still get the
-- variables that stand for those options, through the TaskProlog.
local use = ...
local cli_options = use("client/cli_options")
local command_line = use("client/command_line")
local conflicts = use("options/conflicts")
local gpu_counts = use("options/gpu_counts")
local job_fields = use("lib/job_fields")
local per_gpu = use("options/per_gpu")
local restart_srun = use("client/restart_srun")
local settings = use("settings")
local tres = use("lib/tres")

local given = cli_options.given
local srun_options = {}

-- Whether srun gives its tasks a variable for each of these options, and not only those that it inherited.
local EXPORTS_OPTIONS = settings.release >= 2302
-- Whether --gpus-per-task has become a form of --tres-per-task, with no such variable.
local IS_TRES = settings.release >= 2311

local function variable_of(name)
    return "SLURM_" .. name:upper():gsub("-", "_")
end

local function as_integer(number)
    return string.format("%.0f", number)
end

-- Returns the items of --gres together with the GPUs that the other options put on each node, and the options in the
-- form of a job.
function srun_options.gather(cli)
    local job = cli_options.as_job(cli)
    local items = tres.split(given(cli, "gres"))
    for _, item in ipairs(tres.split(job.gpus_per_node)) do
        gpu_counts.add(items, item, "gpus-per-node")
    end
    local per_node = tres.join(items)
    per_gpu.settle_counts(job, per_node)
    return (gpu_counts.gather(job, per_node, job_fields.counts(job))), job
end

-- How the TaskProlog is to bind tasks to GPUs, as "TASKS_PER_GPU:GPUS_PER_TASK", if the step has a binding.
local function binding(cli, job, gpus)
    local bind = given(cli, "gpu-bind") or given(cli, "tres-bind") or ""
    conflicts.check_binding(bind, gpus)
    local per_task = bind:match("per_task:(%d+)") or (bind == "" and (job.tres_per_task or ""):match("%d+$"))
    local sharing = bind:match("single:(%d+)")
        or (bind == "" and job.ntasks_per_tres and as_integer(job.ntasks_per_tres))
    return (per_task or sharing) and (sharing or "1") .. ":" .. (per_task or "1")
end

-- The options that replace those per GPU. An option that a step only inherits gets none, since it was applied to the
-- job.
local function replacements(cli, job, gpus, is_step)
    local added, counts = {}, job_fields.counts(job)
    local function add(name, value)
        if value then
            added[#added + 1] = "--" .. name .. "=" .. as_integer(value)
        end
    end
    local function applies(name)
        return not is_step or command_line.is_typed(cli, name)
    end
    add("nodes", not is_step and job.min_nodes == job.max_nodes and job.min_nodes)
    add("ntasks", not command_line.has_ntasks(cli) and job.num_tasks)
    add("mem", applies("mem-per-gpu") and job.mib_per_gpu and job.mib_per_gpu * gpus)
    local cpus = applies("cpus-per-gpu") and job.cpus_per_gpu and job.cpus_per_gpu * gpus / (counts.per_node or 1)
    add("cpus-per-task", cpus and math.max(1, is_step and math.floor(cpus) or math.ceil(cpus)))
    return added
end

-- Gives the TaskProlog a variable. It goes first in --export, since srun reads no further than a NONE in that list.
function srun_options.export(cli, name, value)
    cli.export = name .. "=" .. value .. "," .. (given(cli, "export") or "ALL")
end

-- Takes a variable out of --export, which a component of a heterogeneous step inherits from the one before.
function srun_options.forget_export(cli, name)
    if (cli.export or ""):find(name .. "=", 1, true) then
        cli.export = cli.export:gsub(name .. "=[^,]*,", "")
    end
end

-- Removes srun's options for GPUs. `gres` is what srun is to ask for instead, on `gpus` GPUs of each node. Only a step
-- has `limits`, which are those of step_size.limits. If srun must be restarted, this never returns.
function srun_options.replace(cli, job, gres, gpus, limits)
    local is_step = limits ~= nil
    local dropped, kept, must_restart = {gres = "SLURM_GRES"}, {}, job.tres_per_task or job.tres_per_socket
    for _, names in ipairs({cli_options.GPU_COUNTS, cli_options.PER_GPU}) do
        for _, name in ipairs(names) do
            local variable, value = variable_of(name), given(cli, name)
            dropped[name], must_restart = variable, must_restart or (value and names == cli_options.PER_GPU)
            local shown = is_step and os.getenv(variable)
            if EXPORTS_OPTIONS and value and not name:find("bind") and not (name == "gpus-per-task" and IS_TRES) then
                shown = name == "mem-per-gpu" and as_integer(job.mib_per_gpu) or value
            end
            if value and shown then
                kept[#kept + 1] = variable .. "=" .. shown
            end
        end
    end
    local exports = table.concat(kept, " ")
    if not must_restart then
        for _, name in ipairs(cli_options.GPU_COUNTS) do
            if given(cli, name) then
                cli[name] = ""
            end
        end
        if job.tres_per_job and not is_step and job.min_nodes then
            cli.nodes = as_integer(job.min_nodes)
        end
        if #kept > 0 then
            srun_options.export(cli, "SLURM_FRACTION_GPU_OPTIONS", exports)
        end
        return
    end
    local added = replacements(cli, job, gpus, is_step)
    local others = tres.without(given(cli, "tres-per-task"), "gpu")
    dropped["tres-per-task"] = "SLURM_TRES_PER_TASK"
    if others ~= "" and command_line.is_typed(cli, "tres-per-task") then
        added[#added + 1] = "--tres-per-task=" .. others
    end
    added[#added + 1] = "--gres=" .. gres
    -- The second srun asks for plain shards, and would export their size as the step's limits. An inherited variable
    -- wins over --export, so these limits stay.
    restart_srun.without(cli, dropped, added, {
        SLURM_FRACTION_GPU_OPTIONS = exports, SLURM_FRACTION_GPU_BIND = binding(cli, job, gpus) or "",
        SLURM_FRACTION_STEP = limits,
    })
end

return srun_options
