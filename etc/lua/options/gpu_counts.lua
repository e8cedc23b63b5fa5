-- Turns GPUs and shards that are counted per job, task or socket into counts per node, which is how a fraction is
-- counted.
local use = ...
local job_fields = use("lib/job_fields")
local refuse = use("lib/refusal").raise
local settings = use("settings")
local tres = use("lib/tres")

local gpu_counts = {}

-- --gpus counts over the whole job, and a fraction is per node. Returns the item that says the same per node.
local function spread_gpus(item, nodes)
    local gres_type, count = tres.type_and_count(item)
    if not (count and nodes and count % nodes == 0) then
        refuse("--gpus=%s does not say how many GPUs each node has; use --nodes with --gpus-per-node", item.value)
    end
    return tres.parse(tres.bare("gpu", gres_type, count / nodes))
end

-- Adds the item `new`, which came from `field`, to `items`, unless it repeats GPUs from another field. Clients such as
-- submitit may name the same GPUs in --gres and in --gpus-per-node, and the model only once.
function gpu_counts.add(items, new, field)
    new.field = field
    for index, item in ipairs(items) do
        if new.name == "gpu" and item.name == "gpu" and item.field ~= new.field then
            local model, count = tres.type_and_count(item)
            local new_model, new_count = tres.type_and_count(new)
            if count and count == new_count and (model or new_model) == (new_model or model) then
                items[index] = model and item or new
                return
            end
        end
    end
    items[#items + 1] = new
end

-- Returns an item for the shards on each GPU. If each task is to have a GPU of its own, it also returns an item for
-- those GPUs.
local function shards_per_node(item, field, job, counts)
    local gres_type, count = tres.type_and_count(item)
    local times
    if field == "tres_per_task" and counts.per_node and job_fields.has_flag(job, slurm.GRES_ONE_TASK_PER_SHARING) then
        return item, tres.parse(tres.bare("gpu", nil, counts.per_node))
    elseif field == "tres_per_task" then
        times = counts.per_node
    elseif field == "tres_per_socket" then
        times = job_fields.given16(job.sockets_per_node)
    else
        times = 1
        count = count and counts.nodes and count / counts.nodes
    end
    if not (count and times) or count % 1 ~= 0 then
        refuse("%s per %s does not say how many each node has; use --gres=%s:SIZE, which a node's tasks share",
            item.bare, field:sub(10), settings.memory_name)
    end
    return tres.parse(tres.bare("shard", gres_type, count * times))
end

local function to_per_node(item, field, job, counts)
    if field == "tres_per_node" then
        return item
    elseif item.name == "shard" then
        return shards_per_node(item, field, job, counts)
    elseif item.name ~= "gpu" then
        refuse("%s is given per %s, but a fraction is per node; put it in --gres", item.bare, field:sub(10))
    elseif field == "tres_per_job" then
        return spread_gpus(item, counts.nodes)
    end
    local gres_type, count = tres.type_and_count(item)
    local times = counts.per_node
    if field == "tres_per_socket" then
        times = job_fields.given16(job.sockets_per_node)
    end
    if not (count and times) then
        refuse("--gpus-per-%s does not say how many GPUs each node has; add %s", field:sub(10),
            field == "tres_per_task" and "--ntasks-per-node" or "--sockets-per-node")
    end
    return tres.parse(tres.bare("gpu", gres_type, count * times))
end

-- Adds the GPUs and the fraction in one of a job's lists to `items`, and returns the list's other items.
local function gather_list(items, list, field, job, counts)
    tres.check_length(list)
    -- A field that names GPUs twice will be refused, so only its first such item need be compared with others.
    local others, has_gpu = {}, false
    for _, item in ipairs(tres.split(list)) do
        if field == "tres_per_node" or tres.is_gpu_or_fraction(item) then
            for _, translated in ipairs({to_per_node(item, field, job, counts)}) do
                if translated.name == "gpu" and not has_gpu then
                    has_gpu = true
                    gpu_counts.add(items, translated, field)
                else
                    items[#items + 1] = translated
                end
            end
        else
            others[#others + 1] = item
        end
    end
    return others
end

-- Returns all of a job's fraction and GPU items as items per node, and by field what remains of its other lists.
function gpu_counts.gather(job, per_node, counts)
    local items, rest = {}, {}
    for _, field in ipairs(tres.FIELDS) do
        local list = field == "tres_per_node" and per_node or job[field]
        rest[field] = list and gather_list(items, list, field, job, counts) or {}
    end
    return items, rest
end

return gpu_counts
