-- How many GPUs and CPUs the largest node offers a fraction. A job that leaves its number of nodes open gets the fewest
-- that hold it.
local use = ...
local job_fields = use("lib/job_fields")
local parser = use("request/parser")
local tres = use("lib/tres")

local node_size = {}

-- The job's mode. --gpus and --gpus-per-task can give it too, by naming the GRES type of a pool.
function node_size.mode(job, per_node)
    local items = tres.split(per_node)
    for _, field in ipairs({"tres_per_job", "tres_per_task"}) do
        for _, item in ipairs(tres.split(job[field])) do
            items[#items + 1] = item
        end
    end
    return parser.mode(items)
end

-- The GPUs of `model` (nil for any) that one job in `mode` can share on a node of `kind`.
local function shared_gpus(kind, mode, model)
    local count = 0
    for _, group in ipairs(kind.gpus) do
        local is_of_model = not model or model == group.model or model == group.type
        if group.shards > 0 and (group.mode or mode) == mode and is_of_model then
            count = count + group.count
        end
    end
    return count
end

function node_size.gpus(kinds, mode, model)
    local most = 0
    for _, kind in ipairs(kinds) do
        most = math.max(most, shared_gpus(kind, mode, model))
    end
    return most
end

-- Raises the job's least number of nodes until they have the CPUs for its tasks.
function node_size.fit_tasks(job, per_node, scope)
    local counts = job_fields.counts(job, scope.nodes)
    if counts.nodes or not counts.tasks then
        return
    end
    local cpus, mode = 0, node_size.mode(job, per_node)
    for _, kind in ipairs(scope.kinds) do
        cpus = math.max(cpus, shared_gpus(kind, mode) > 0 and kind.cpus or 0)
    end
    local tasks_each = math.floor(cpus / (job_fields.given16(job.cpus_per_task) or 1))
    local nodes = tasks_each > 0 and math.ceil(counts.tasks / tasks_each) or 1
    if nodes > (counts.min_nodes or 1) and nodes <= (counts.max_nodes or nodes) then
        job.min_nodes = nodes
    end
end

return node_size
