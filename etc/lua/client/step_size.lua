-- The size that a step asks for: whether its job can give it, and how it reaches Slurm and the TaskProlog.
local use = ...
local refuse = use("lib/refusal").raise
local settings = use("settings")
local sizes = use("request/sizes")

local step_size = {}

-- An amount in shards. Returns nil for `auto`, which the job has settled, and for a share at a site whose GPUs differ
-- in size.
local function in_shards(amount)
    if amount.auto then
        return nil
    end
    local gpu_shards
    for _, kind in ipairs(amount.share and settings.kinds or {}) do
        for _, group in ipairs(kind.gpus) do
            if group.shards > 0 and (gpu_shards or group.shards) ~= group.shards then
                return nil
            end
            gpu_shards = group.shards > 0 and group.shards or gpu_shards
        end
    end
    return sizes.in_shards(amount, gpu_shards)
end

-- The shards of a step that names a size. Steps wait for each other until their sizes fit into the job's.
function step_size.shards(wanted, job)
    local said = wanted.said
    if said.mode and wanted.mode ~= job.mode then
        refuse("%s: this job runs in mode:%s, and so do its steps; drop the mode", said.mode, job.mode)
    end
    for _, key in ipairs({"size", "ceiling"}) do
        if wanted[key] and (in_shards(wanted[key]) or 0) > job.limit then
            refuse("%s: this job has only %s; ask for no more, or submit a larger job", said[key],
                sizes.format_shards(job.limit))
        end
    end
    -- Slurm gives a step its shards one GPU after another, so a step reaches several GPUs only by taking all of the
    -- job's shards on each.
    return wanted.gpus > 1 and job.shards or math.max(1, math.min(in_shards(wanted.size) or job.shards, job.shards))
end

local function for_task_prolog(amount)
    local shards = amount and in_shards(amount)
    if shards then
        return string.format("%.0f", shards * settings.shard_mib)
    end
    return amount and amount.share and string.format("u%.0f", amount.share * 1e6) or "0"
end

-- A step's size, burst ceiling and SM ceiling, as the TaskProlog reads them from SLURM_FRACTION_STEP. The step's shards
-- would not do: they leave out the ceilings, and on several GPUs they are all of the job's.
function step_size.limits(wanted)
    local size, ceiling = for_task_prolog(wanted.size), for_task_prolog(wanted.ceiling)
    return string.format("%s:%s:%.0f", size, ceiling, wanted.sm_max or 0)
end

return step_size
