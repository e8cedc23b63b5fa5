-- A step in a job, and what it may ask for.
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
function step.job_variable(cli, name)
    local is_own = step.job(cli) == os.getenv("SLURM_FRACTION_JOB_ID") and not os.getenv("SLURM_HET_SIZE")
    return is_own and os.getenv(name) or nil
end

local job_variable = step.job_variable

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
