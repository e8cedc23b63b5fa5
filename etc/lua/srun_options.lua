-- Rids srun of the options that would ask for whole GPUs, and keeps what they mean. A step's tasks still
-- get the variables that those options came from, through the TaskProlog.
local use = ...
local cli_options = use("cli_options")
local options = use("options")
local per_gpu = use("per_gpu")
local refuse = use("refusal").raise
local rerun = use("rerun")
local settings = use("settings")
local shape = use("shape")
local tres = use("tres")

local given = cli_options.given
local srun_options = {}

-- Whether srun gives its tasks a variable for each of these options, and not only those that it inherited.
local EXPORTS_OPTIONS = settings.release >= 2302
-- Whether --gpus-per-task has become a form of --tres-per-task, with no such variable.
local IS_TRES = settings.release >= 2311

local function variable_of(name)
    return "SLURM_" .. name:upper():gsub("-", "_")
end

local function whole(number)
    return string.format("%.0f", number)
end

-- The items of --gres with the GPUs that the other options put on each node, and the options as a job.
function srun_options.gather(cli)
    local job = cli_options.as_job(cli)
    local items = tres.split(given(cli, "gres"))
    for _, item in ipairs(tres.split(job.gpus_per_node)) do
        options.add(items, item, "gpus-per-node")
    end
    local per_node = tres.join(items)
    per_gpu.settle_shape(job, per_node)
    return (options.gather(job, per_node, shape.of(job))), job
end

-- How the TaskProlog is to deal a node's GPUs out: each GPU to so many tasks, and each task so many GPUs.
local function binding(cli, job, gpus)
    local bind = given(cli, "gpu-bind") or given(cli, "tres-bind") or ""
    if gpus > 1 and bind:find("ma[ps]k?_gpu") then
        refuse("a map or mask cannot bind tasks to fractions; use --gpu-bind=per_task:1 or --gpu-bind=single:N")
    end
    local per_task = bind:match("per_task:(%d+)") or (bind == "" and (job.tres_per_task or ""):match("%d+$"))
    local sharing = bind:match("single:(%d+)") or (bind == "" and job.ntasks_per_tres and whole(job.ntasks_per_tres))
    return (per_task or sharing) and (sharing or "1") .. ":" .. (per_task or "1")
end

-- What stands in for the options per GPU. Those that a step only inherits, its job has had already.
local function replacements(cli, job, gpus, is_step)
    local added, counts = {}, shape.of(job)
    local function add(name, value)
        added[#added + 1] = value and "--" .. name .. "=" .. whole(value) or nil
    end
    local function counts_here(name)
        return not is_step or rerun.is_typed(cli, name)
    end
    add("nodes", not is_step and job.min_nodes == job.max_nodes and job.min_nodes)
    add("ntasks", not (rerun.is_typed(cli, "ntasks") or rerun.is_typed(cli, "n")) and job.num_tasks)
    add("mem", counts_here("mem-per-gpu") and job.mib_per_gpu and job.mib_per_gpu * gpus)
    local cpus = counts_here("cpus-per-gpu") and job.cpus_per_gpu and job.cpus_per_gpu * gpus / (counts.per_node or 1)
    add("cpus-per-task", cpus and math.max(1, is_step and math.floor(cpus) or math.ceil(cpus)))
    return added
end

-- Gives the TaskProlog a variable. srun reads no further than a NONE in this list.
function srun_options.export(cli, name, value)
    cli.export = name .. "=" .. value .. "," .. (given(cli, "export") or "ALL")
end

-- A component of a heterogeneous step inherits the list of the one before.
function srun_options.forget_export(cli, name)
    if (cli.export or ""):find(name .. "=", 1, true) then
        cli.export = cli.export:gsub(name .. "=[^,]*,", "")
    end
end

-- `gres` is what srun is to ask for instead, on `gpus` GPUs of each node. Only a step has `limits`, which are those of
-- step.limits. If srun must run again, this never returns.
function srun_options.replace(cli, job, gres, gpus, limits)
    local is_step = limits ~= nil
    local dropped, kept, must_rerun = {gres = "SLURM_GRES"}, {}, job.tres_per_task or job.tres_per_socket
    for _, names in ipairs({cli_options.GPU_COUNTS, cli_options.PER_GPU}) do
        for _, name in ipairs(names) do
            local variable, value = variable_of(name), given(cli, name)
            dropped[name], must_rerun = variable, must_rerun or (value and names == cli_options.PER_GPU)
            local shown = is_step and os.getenv(variable)
            if EXPORTS_OPTIONS and value and not name:find("bind") and not (name == "gpus-per-task" and IS_TRES) then
                shown = name == "mem-per-gpu" and whole(job.mib_per_gpu) or value
            end
            kept[#kept + 1] = value and shown and variable .. "=" .. shown or nil
        end
    end
    local exports = table.concat(kept, " ")
    if not must_rerun then
        for _, name in ipairs(cli_options.GPU_COUNTS) do
            if given(cli, name) then
                cli[name] = ""
            end
        end
        if job.tres_per_job and not is_step and job.min_nodes then
            cli.nodes = whole(job.min_nodes)
        end
        if #kept > 0 then
            srun_options.export(cli, "SLURM_FRACTION_GPU_OPTIONS", exports)
        end
        return
    end
    local added = replacements(cli, job, gpus, is_step)
    local others = tres.without(given(cli, "tres-per-task"), "gpu")
    dropped["tres-per-task"] = "SLURM_TRES_PER_TASK"
    added[#added + 1] = others ~= "" and rerun.is_typed(cli, "tres-per-task") and "--tres-per-task=" .. others or nil
    added[#added + 1] = "--gres=" .. gres
    -- An inherited variable wins over --export, so the second srun cannot put its shards in the place of these limits.
    rerun.without(cli, dropped, added, {
        SLURM_FRACTION_GPU_OPTIONS = exports, SLURM_FRACTION_GPU_BIND = binding(cli, job, gpus) or "",
        SLURM_FRACTION_STEP = limits,
    })
end

return srun_options
