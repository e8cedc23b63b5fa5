-- A step in a fraction: what it may ask for, and the shards that stand for that.
local use = ...
local cli_options = use("cli_options")
local record = use("record")
local refusal = use("refusal")
local settings = use("settings")
local sizes = use("sizes")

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

-- squeue lists every component of a heterogeneous job, even if it is asked for one.
local function ask_slurmctld(job_id, offset)
    local squeue = io.popen([["$(dirname "$(readlink /proc/$PPID/exe)")/squeue" 2>/dev/null --local --noheader ]]
        .. "--Format=HetJobOffset:20,NumNodes:20,tres-per-socket:2000 --jobs=" .. job_id)
    local nodes, request
    for component, count, text in squeue:read("*a"):gmatch("(%S+) +(%d+)%S* +(%S*)[^\n]*") do
        if not nodes or tonumber(component) == offset then
            nodes, request = count, text
        end
    end
    squeue:close()
    local found = nodes and request:find("sf1/", 1, true) ~= nil and record.parse({tres_per_socket = request})
    return found and {mode = found.mode, shards = found.shards, limit = found.limit,
        gpus = math.ceil(found.total_gpus / tonumber(nodes))}
end

-- The job's `mode`, and its `shards`, `limit` and `gpus` on a node. False if it is no fraction, and nil if that is
-- unknown. `offset` is srun's heterogeneous group. Only where the variables cannot tell is slurmctld asked.
function step.fraction(cli, offset)
    -- In a step with a size of its own, the usual variables are the step's.
    local mib, limit = (step.job_variable(cli, "SLURM_FRACTION_JOB_SIZE") or ""):match("^(%d+):(%d+)$")
    mib = tonumber(mib or step.job_variable(cli, "SLURM_FRACTION_REQUEST_MIB") or "")
    if mib then
        local shards, held = mib / settings.shard_mib, tonumber(os.getenv("SLURM_SHARDS_ON_NODE") or "")
        return {
            mode = os.getenv("SLURM_FRACTION_MODE"), shards = shards, gpus = math.ceil((held or shards) / shards),
            limit = tonumber(limit or os.getenv("SLURM_FRACTION_LIMIT_MIB")) / settings.shard_mib,
        }
    end
    local job_id, is_het = step.job(cli), os.getenv("SLURM_HET_SIZE")
    local has_whole_gpus = job_id == os.getenv("SLURM_JOB_ID") and os.getenv("SLURM_JOB_GPUS")
        and not (is_het or os.getenv("SLURM_SHARDS_ON_NODE"))
    if has_whole_gpus then
        return false
    elseif job_id:find("^%d+$") then
        return ask_slurmctld(job_id, offset)
    end
end

-- An amount in shards. Nil for `auto`, which the job has settled, and for a share where GPUs differ in size.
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
function step.shards(wanted, job)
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
    -- Slurm fills a step's shards GPU by GPU, so to reach several it must take all of each.
    return wanted.gpus > 1 and job.shards or math.max(1, math.min(in_shards(wanted.size) or job.shards, job.shards))
end

local function for_task_prolog(amount)
    local shards = amount and in_shards(amount)
    if shards then
        return string.format("%.0f", shards * settings.shard_mib)
    end
    return amount and amount.share and string.format("u%.0f", amount.share * 1e6) or "0"
end

-- What a step names, as the TaskProlog reads it from SLURM_FRACTION_STEP. Its shards do not tell: they leave out
-- the ceilings, and on several GPUs they are all of the job's.
function step.limits(wanted)
    local size, ceiling = for_task_prolog(wanted.size), for_task_prolog(wanted.ceiling)
    return string.format("%s:%s:%.0f", size, ceiling, wanted.sm_max or 0)
end

return step
