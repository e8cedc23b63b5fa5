-- What the largest node offers a fraction. A job that leaves its number of nodes open takes the fewest that hold it.
local use = ...
local shape = use("shape")

local node_size = {}

-- The GPUs of `model` (nil for any) that one job can share on a node of `kind`.
local function shared_gpus(kind, model)
    local count = 0
    for _, group in ipairs(kind.gpus) do
        if group.shards > 0 and group.mode ~= "sm" and (not model or model == group.model or model == group.type) then
            count = count + group.count
        end
    end
    return count
end

function node_size.gpus(kinds, model)
    local most = 0
    for _, kind in ipairs(kinds) do
        most = math.max(most, shared_gpus(kind, model))
    end
    return most
end

-- Raises the job's least number of nodes until they have the CPUs for its tasks.
function node_size.fit_tasks(job, scope)
    local counts = shape.of(job, scope.nodes)
    if counts.nodes or not counts.tasks then
        return
    end
    local cpus = 0
    for _, kind in ipairs(scope.kinds) do
        for _, group in ipairs(kind.gpus) do
            cpus = math.max(cpus, group.shards > 0 and kind.cpus or 0)
        end
    end
    local per_node = math.floor(cpus / (shape.given16(job.cpus_per_task) or 1))
    local nodes = per_node > 0 and math.ceil(counts.tasks / per_node) or 1
    if nodes > (counts.min_nodes or 1) and nodes <= (counts.max_nodes or nodes) then
        job.min_nodes = nodes
    end
end

return node_size
