-- A job's counts of nodes and tasks, as far as the user gave them.
local shape = {}

local NO_VAL, NO_VAL16 = 0xfffffffe, 0xfffe

function shape.given(value, unset)
    return value and value > 0 and value < (unset or NO_VAL) and value or nil
end

function shape.given16(value)
    return shape.given(value, NO_VAL16)
end

-- `nodes` is the node count where only one is possible, and `per_node` likewise the tasks on each node.
function shape.of(job)
    local counts = {
        min_nodes = shape.given(job.min_nodes),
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
    counts.chosen = tasks ~= nil or shape.given16(job.ntasks_per_node) ~= nil
    return counts
end

return shape
