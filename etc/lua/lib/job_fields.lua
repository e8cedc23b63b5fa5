-- Reads the fields of Slurm's job tables: unset numbers, states, flags, and the counts of nodes and tasks.
local job_fields = {}

local NO_VAL = 0xfffffffe
job_fields.NO_VAL, job_fields.NO_VAL16 = NO_VAL, 0xfffe
-- Slurm refuses a list of GRES, partitions or dependencies of more than 1024 characters, but only after job_submit,
-- for which slurmctld holds its locks. The plugins therefore do not read a list that is longer than this.
job_fields.LONGEST_LIST = 2048
-- How much of the start of a batch script the plugins read.
job_fields.SCRIPT_BYTES = 65536
job_fields.PENDING, job_fields.RUNNING = 0, 1

-- The state of an existing job, without the flags that Slurm keeps above its lowest byte.
function job_fields.state(job)
    return job.job_state % 256
end

function job_fields.is_pending(job)
    return job_fields.state(job) == job_fields.PENDING
end

-- The number in a field, or nil if the user did not give it. Slurm shows that as 0 or as NO_VAL.
function job_fields.given(value, unset)
    return value and value > 0 and value < (unset or NO_VAL) and value or nil
end

-- The same for a field of 16 bits.
function job_fields.given16(value)
    return job_fields.given(value, job_fields.NO_VAL16)
end

-- Whether the job is a component of a heterogeneous job.
function job_fields.is_component(job)
    return (job.het_job_offset or NO_VAL) < NO_VAL
end

-- This uses arithmetic, since Lua 5.1 has no bit operators. `flag` is nil if this release of Slurm lacks it.
function job_fields.has_flag(job, flag)
    return flag ~= nil and math.floor(job.bitflags / flag) % 2 == 1
end

function job_fields.set_flag(job, flag, is_on)
    if flag and job_fields.has_flag(job, flag) ~= is_on then
        job.bitflags = job.bitflags + (is_on and flag or -flag)
    end
end

-- The job's `min_nodes`, `max_nodes` and `tasks`, as far as the user gave them. The result also has `nodes` if only one
-- count of nodes is possible, and `per_node` if the tasks on each node are known. `named` lists the nodes of
-- --nodelist, if any.
function job_fields.counts(job, named)
    local counts = {
        min_nodes = job_fields.given(job.min_nodes) or (named and #named),
        max_nodes = job_fields.given(job.max_nodes),
        tasks = job_fields.given(job.num_tasks),
        per_node = job_fields.given16(job.ntasks_per_node),
    }
    local tasks, least = counts.tasks, counts.min_nodes or 1
    if tasks and counts.per_node then
        counts.nodes = math.max(least, math.ceil(tasks / counts.per_node))
    elseif least == (counts.max_nodes or tasks or least) or least == tasks then
        counts.nodes = least
    end
    if not counts.per_node and (not tasks or counts.nodes == 1 or counts.nodes == tasks) then
        counts.per_node = tasks and tasks / counts.nodes or 1
    end
    return counts
end

return job_fields
