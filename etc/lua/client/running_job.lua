-- Finds the job that an srun is a step of, and the fraction that this job holds.
local use = ...
local given = use("client/cli_options").given
local settings = use("settings")
local stored_request = use("request/stored_request")

local running_job = {}

-- The id of the job that this srun is a step of, or else false or nil.
function running_job.id(cli)
    return cli.type == "srun" and (given(cli, "jobid") or os.getenv("SLURM_JOB_ID") or os.getenv("SLURM_JOBID"))
end

-- The value of a variable, if the environment is that of the step's own job and the job is a fraction. After --jobid or
-- an salloc, and in a heterogeneous job, the environment may describe another job.
function running_job.variable(cli, name)
    local is_own = running_job.id(cli) == os.getenv("SLURM_FRACTION_JOB_ID") and not os.getenv("SLURM_HET_SIZE")
    return is_own and os.getenv(name) or nil
end

-- Reads the job's fraction with the squeue that lies beside this srun. squeue lists every component of a heterogeneous
-- job, even if it is asked for one.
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
    local found = nodes and request:find("sf1/", 1, true) ~= nil and stored_request.parse({tres_per_socket = request})
    return found and {mode = found.mode, shards = found.shards, limit = found.limit,
        gpus = math.ceil(found.total_gpus / tonumber(nodes))}
end

-- The job's `mode`, and its `shards`, `limit` and `gpus` on a node. Returns false if the job is no fraction, and nil if
-- that is unknown. `offset` is srun's heterogeneous group. slurmctld is asked only if the environment cannot tell.
function running_job.fraction(cli, offset)
    -- In a step with a size of its own, REQUEST_MIB and LIMIT_MIB are the step's, and JOB_SIZE has the job's.
    local mib, limit = (running_job.variable(cli, "SLURM_FRACTION_JOB_SIZE") or ""):match("^(%d+):(%d+)$")
    mib = tonumber(mib or running_job.variable(cli, "SLURM_FRACTION_REQUEST_MIB") or "")
    if mib then
        local shards, held = mib / settings.shard_mib, tonumber(os.getenv("SLURM_SHARDS_ON_NODE") or "")
        return {
            mode = os.getenv("SLURM_FRACTION_MODE"), shards = shards, gpus = math.ceil((held or shards) / shards),
            limit = tonumber(limit or os.getenv("SLURM_FRACTION_LIMIT_MIB")) / settings.shard_mib,
        }
    end
    local job_id, is_het = running_job.id(cli), os.getenv("SLURM_HET_SIZE")
    local has_whole_gpus = job_id == os.getenv("SLURM_JOB_ID") and os.getenv("SLURM_JOB_GPUS")
        and not (is_het or os.getenv("SLURM_SHARDS_ON_NODE"))
    if has_whole_gpus then
        return false
    elseif job_id:find("^%d+$") then
        return ask_slurmctld(job_id, offset)
    end
end

return running_job
