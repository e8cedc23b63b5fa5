-- A step in a job: what it may ask for, and the shards that give it the job's GPUs.
local use = ...
local cli_options = use("cli_options")
local refusal = use("refusal")
local settings = use("settings")
local sizes = use("sizes")
local tres = use("tres")

local given, refuse = cli_options.given, refusal.raise
local step = {}

-- The id of the job that this srun is a step of, or else false or nil.
function step.job(cli)
    return cli.type == "srun" and (given(cli, "jobid") or os.getenv("SLURM_JOB_ID") or os.getenv("SLURM_JOBID"))
end

-- A variable of the step's job, if that is a fraction. After --jobid or an salloc, and in a heterogeneous job,
-- the variables may describe another.
local function job_variable(cli, name)
    local is_own = step.job(cli) == os.getenv("SLURM_FRACTION_JOB_ID") and not os.getenv("SLURM_HET_SIZE")
    return is_own and os.getenv(name) or nil
end

-- An amount in MiB. A share is unknown, and so nil, where GPUs differ in size.
local function in_mib(amount)
    local gpu_shards
    for _, kind in ipairs(amount.share and settings.kinds or {}) do
        for _, group in ipairs(kind.gpus) do
            if group.shards > 0 and (gpu_shards or group.shards) ~= group.shards then
                return nil
            end
            gpu_shards = group.shards > 0 and group.shards or gpu_shards
        end
    end
    return sizes.in_shards(amount, gpu_shards) * settings.shard_mib
end

-- Limits belong to the job, so a step that names one must be told what it really gets.
function step.notes(cli, wanted)
    local said = wanted.said
    local limit = tonumber(job_variable(cli, "SLURM_FRACTION_LIMIT_MIB") or "")
    local own = tonumber(job_variable(cli, "SLURM_FRACTION_REQUEST_MIB") or "")
    local mode = job_variable(cli, "SLURM_FRACTION_MODE")
    if mode and said.mode and wanted.mode ~= mode then
        refuse("%s: this job runs in mode:%s, and so do its steps; drop the mode", said.mode, mode)
    elseif not limit then
        return
    end
    for _, key in ipairs({"size", "ceiling"}) do
        if wanted[key] and (in_mib(wanted[key]) or 0) > limit then
            refuse("%s: this job has only %s; ask for no more, or submit a larger job", said[key], sizes.format(limit))
        end
    end
    if (in_mib(wanted.size) or own) ~= own then
        return {refusal.message("%s: a step has no limit of its own, and shares the job's %s", said.size,
            sizes.format(limit))}
    end
end

-- A step inherits its job's shards per task (see layout.lua), which allow only one task for each GPU.
function step.drop_inherited_shards(cli)
    local per_task = given(cli, "tres-per-task")
    if per_task and per_task == os.getenv("SLURM_TRES_PER_TASK") and tres.has_fraction(per_task) then
        cli["tres-per-task"] = tres.without_shards(per_task)
    end
end

-- The shell of an salloc has no SLURM_SHARDS_ON_NODE, but it has the shards of each task, and a task for each GPU.
local function shards_of_salloc(cli)
    if given(cli, "jobid") and cli.jobid ~= os.getenv("SLURM_JOB_ID") or os.getenv("SLURM_HET_SIZE") then
        return nil
    end
    local gpus = tonumber((os.getenv("SLURM_TASKS_PER_NODE") or ""):match("^%d+") or "")
    for _, item in ipairs(tres.split(os.getenv("SLURM_TRES_PER_TASK"))) do
        local _, count = tres.type_and_count(item)
        if item.name == "shard" and count and gpus then
            return string.format("%.0f", count * gpus)
        end
    end
end

-- Give a step that names no GRES what it would inherit at any other site: all of the node's shards.
function step.inherit_shards(cli)
    local shards = job_variable(cli, "SLURM_SHARDS_ON_NODE") or shards_of_salloc(cli)
    if shards and not given(cli, "gres") then
        step.drop_inherited_shards(cli)
        if not tres.has_fraction(given(cli, "tres-per-task"), "gpu") then
            cli.gres = "shard:" .. shards
        end
    end
end

-- Slurm fills a step's shards GPU by GPU, so to reach every GPU it must ask for all.
function step.all_shards(cli, wanted)
    local shards = job_variable(cli, "SLURM_SHARDS_ON_NODE")
    if not shards and wanted.size.share then
        refuse("%s: a step on several GPUs needs the job's size; give it with %s", wanted.said.size,
            settings.memory_name)
    end
    return tres.bare("shard", nil, tonumber(shards or "") or wanted.gpus * sizes.in_shards(wanted.size))
end

-- Scripts that were written for whole GPUs often repeat the request in their srun. gpu:0 asks for none.
function step.check_gpus(cli)
    local names_gpu = false
    for _, item in ipairs(tres.split(cli.gres)) do
        names_gpu = names_gpu or (item.name == "gpu" and select(2, tres.type_and_count(item)) ~= 0)
    end
    for _, name in ipairs(cli_options.GPU_COUNTS) do
        names_gpu = names_gpu or given(cli, name)
    end
    if names_gpu and job_variable(cli, "SLURM_FRACTION_LEVEL") then
        refuse("this job has a fraction, so its steps cannot ask for whole GPUs; drop srun's GPU options")
    end
end

return step
