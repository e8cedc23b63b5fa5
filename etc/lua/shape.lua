-- A job's flags, and its counts of nodes and tasks as far as the user gave them.
local shape = {}

local NO_VAL = 0xfffffffe
shape.NO_VAL, shape.NO_VAL16 = NO_VAL, 0xfffe

function shape.given(value, unset)
    return value and value > 0 and value < (unset or NO_VAL) and value or nil
end

function shape.given16(value)
    return shape.given(value, shape.NO_VAL16)
end

function shape.is_component(job)
    return (job.het_job_offset or NO_VAL) < NO_VAL
end

-- Lua 5.1 has no bit operators. `flag` is nil where this Slurm lacks it.
function shape.has_flag(job, flag)
    return flag ~= nil and math.floor(job.bitflags / flag) % 2 == 1
end

function shape.set_flag(job, flag, is_on)
    if flag and shape.has_flag(job, flag) ~= is_on then
        job.bitflags = job.bitflags + (is_on and flag or -flag)
    end
end

-- `nodes` is the node count where only one is possible, and `per_node` likewise the tasks on each node.
-- `named` is the list of the nodes in --nodelist, if any.
function shape.of(job, named)
    local counts = {
        min_nodes = shape.given(job.min_nodes) or (named and #named),
        max_nodes = shape.given(job.max_nodes),
        tasks = shape.given(job.num_tasks),
        per_node = shape.given16(job.ntasks_per_node),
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

return shape
