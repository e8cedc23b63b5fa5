-- Checks what an srun inside a job asks for, and turns it into shards. Steps never pass through job_submit.
local use = ...
local cli_options = use("client/cli_options")
local command_line = use("client/command_line")
local parser = use("request/parser")
local per_gpu = use("options/per_gpu")
local refuse = use("lib/refusal").raise
local running_job = use("client/running_job")
local settings = use("settings")
local srun_options = use("client/srun_options")
local step_size = use("client/step_size")
local step_tasks = use("client/step_tasks")
local tres = use("lib/tres")

local given = cli_options.given

-- The variable from which the TaskProlog reads a step's limits.
local LIMITS = "SLURM_FRACTION_STEP"

local function only_shards(items)
    for _, item in ipairs(items) do
        if tres.is_fraction(item) and item.name ~= "shard" then
            return false
        end
    end
    return true
end

-- The GPUs for each task, or nil. In an salloc, the job's shards have replaced its GPUs in SLURM_TRES_PER_TASK, so only
-- the binding still has their number.
local function gpus_per_task(cli)
    local count = (cli_options.as_job(cli).tres_per_task or ""):match("%d+$")
    if not count and tres.has_fraction(os.getenv("SLURM_TRES_PER_TASK")) then
        count = (given(cli, "tres-bind") or ""):match("gpu:per_task:(%d+)")
    end
    return tonumber(count or "")
end

-- The most tasks that a step puts on one of its `nodes` nodes.
local function tasks_on_node(cli, nodes)
    local most = cli_options.number(cli, "ntasks-per-node")
    if not command_line.has_task_count(cli) then
        return most or 1
    end
    local tasks = cli_options.number(cli, "ntasks") or 1
    return most and math.min(most, tasks - nodes + 1) or math.ceil(tasks / nodes)
end

-- Returns the GPUs on each node that a step's options come to, and whether the step asks for them itself instead of
-- inheriting them. Unlike a job's GPUs, they need not divide evenly among the nodes.
local function gpus_of_step(cli, items)
    local nodes = cli_options.number(cli, "nodes") or 1
    nodes = math.min(nodes, cli_options.number(cli, "ntasks") or nodes)
    for _, item in ipairs(items) do
        if item.name == "gpu" then
            return select(2, tres.type_and_count(item)), true
        end
    end
    local each, total = cli_options.number(cli, "gpus-per-node"), cli_options.number(cli, "gpus")
    local per_task = gpus_per_task(cli)
    return per_task and per_task * tasks_on_node(cli, nodes) or each or (total and math.ceil(total / nodes)),
        total and given(cli, "gpus") ~= os.getenv("SLURM_GPUS") or each and not os.getenv("SLURM_GPUS_PER_NODE")
end

-- Gives a step shards of the fraction `held`, in place of the GPUs or the size that it asks for. Scripts that were
-- written for whole GPUs often repeat their request in srun.
local function filter_step(cli, items, held)
    local ours, others = cli_options.divide_gres(items)
    local gpus, is_explicit = gpus_of_step(cli, ours)
    if is_explicit and (gpus or 0) > held.gpus then
        refuse("this job has a fraction of %s GPU(s) on each node, so its steps cannot have %s; ask for fewer",
            held.gpus, gpus)
    end
    gpus = math.min(gpus or held.gpus, held.gpus)
    local shards, limits = held.shards, step_size.limits({})
    if tres.has_fraction(cli.gres) then
        local wanted = parser.parse(items)
        shards, gpus = step_size.shards(wanted, held), wanted.gpus
        limits = step_size.limits(wanted)
        srun_options.export(cli, LIMITS, limits)
    end
    local gres = cli_options.join_gres(tres.bare("shard", nil, shards * gpus), others)
    gres = (gpus == 0 or cli.gres == "none") and "none" or gres
    if cli_options.name_gpus(cli) then
        local job = cli_options.as_job(cli)
        job.num_tasks = job.ntasks_per_tres and job.ntasks_per_tres * gpus * (job.min_nodes or 1)
        srun_options.replace(cli, job, gres, gpus, limits)
    end
    step_tasks.drop_inherited_shards(cli)
    cli.gres = gres
end

-- Handles a step that asks for plain shards. Slurm can judge those itself, so the job is not looked up.
local function filter_shards(cli, items)
    for _, item in ipairs(items) do
        local _, count = tres.type_and_count(item)
        if item.name == "shard" and count then
            srun_options.export(cli, LIMITS, step_size.limits({size = {shards = count}}))
        end
    end
    if settings.multiple_sharing then
        step_tasks.drop_inherited_shards(cli)
    end
end

-- Whether the step's shards per task are another job's. An salloc without a fraction that was started inside a fraction
-- hands that fraction's shards per task on to its own steps.
local function has_shards_of_another_job(cli, offset)
    return per_gpu.SHARDS_ARE_PER_TASK and tres.has_fraction(os.getenv("SLURM_TRES_PER_TASK"))
        and running_job.fraction(cli, offset) == false
end

-- Returns true if the step is settled, and false if it may be one of a job with whole GPUs.
return function(cli, offset)
    local items, has_fraction = tres.split(given(cli, "gres")), tres.has_fraction(cli.gres)
    srun_options.forget_export(cli, LIMITS)
    step_tasks.count_tasks(cli)
    local is_plain_shards = has_fraction and only_shards(items)
    local needs_job = cli_options.name_gpus(cli) or (#cli_options.divide_gres(items) > 0 and not is_plain_shards)
    local held = needs_job and running_job.fraction(cli, offset)
    if held then
        filter_step(cli, items, held)
        return true
    elseif needs_job and has_fraction then
        refuse("job %s holds no fraction, so its steps cannot ask for one; drop srun's --gres", running_job.id(cli))
    elseif has_fraction then
        filter_shards(cli, items)
        return true
    elseif has_shards_of_another_job(cli, offset) then
        step_tasks.drop_inherited_shards(cli)
    elseif per_gpu.SHARDS_ARE_PER_TASK then
        step_tasks.inherit_shards(cli, offset)
    end
    return false
end
