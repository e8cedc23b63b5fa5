-- Slurm's other GPU options, beside a fraction. Left alone, each would fail obscurely or add whole GPUs.
local use = ...
local reach = use("reach")
local refusal = use("refusal")
local settings = use("settings")
local shape = use("shape")
local tres = use("tres")

local refuse = refusal.raise
local options = {}

local function names_gpu(list)
    tres.check_length(list)
    return list ~= nil and list:find("%f[%w_]gpu%f[^%w_]") ~= nil
end

-- Takes out of the job the partitions that give each job whole nodes. Returns its scope, and a note if there were any.
function options.shared_scope(job, part_list)
    local scope, kept, dropped = reach.scope(job, part_list), {}, nil
    for _, name in ipairs(scope.partitions or {}) do
        if part_list[name].max_share == 0 then
            dropped = name
        end
    end
    if not dropped then
        return scope
    end
    for name in (job.partition or ""):gmatch("[^,]+") do
        kept[#kept + 1] = not (part_list[name] and part_list[name].max_share == 0) and name or nil
    end
    if #kept == 0 then
        refuse("partition '%s' gives each job whole nodes; choose another, or use --gres=gpu:1", dropped)
    end
    job.partition = table.concat(kept, ",")
    return reach.scope(job, part_list),
        refusal.message("partition '%s' gives each job whole nodes, so this job keeps to %s", dropped, job.partition)
end

-- Slurm gives a job that sets cores aside, even none, its nodes whole. Older releases hide that from job_submit.
function options.check_specialized(count)
    if count then
        refuse("--core-spec and --thread-spec would take the node's GPUs whole; drop them, or use --gres=gpu:1 "
            .. "instead of a fraction")
    end
end

function options.check_cron(is_cron)
    if is_cron and settings.planner then
        refuse("Slurm lets nobody change a scrontab job, so the planner cannot place this fraction; have the "
            .. "entry run `sbatch --gres=...` instead")
    end
end

function options.check(job)
    if names_gpu(job.tres_freq) then
        refuse("--gpu-freq cannot be combined with a fraction, since the GPU's clock is shared; drop it, or use "
            .. "--gres=gpu:1")
    elseif job.shared == 0 then
        refuse("--exclusive would take the node's GPUs whole; drop it, or use --gres=gpu:1 instead of a fraction")
    end
    options.check_specialized(job.core_spec or job.thread_spec)
end

-- --gpus counts over the whole job, and a fraction is per node. Returns the item that says the same per node.
local function spread_gpus(item, nodes)
    local gres_type, count = tres.type_and_count(item)
    if not (count and nodes and count % nodes == 0) then
        refuse("--gpus=%s does not say how many GPUs each node has; use --nodes with --gpus-per-node", item.value)
    end
    return tres.parse(tres.bare("gpu", gres_type, count / nodes))
end

-- Clients such as submitit may name the same GPUs twice, in --gres and in --gpus-per-node, and the model only once.
function options.add(items, new, field)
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

-- Returns the shards on each GPU, and an item for the GPUs where each task is to have its own.
local function shards_per_node(item, field, job, counts)
    local gres_type, count = tres.type_and_count(item)
    local times
    if field == "tres_per_task" and counts.per_node and shape.has_flag(job, slurm.GRES_ONE_TASK_PER_SHARING) then
        return item, tres.parse(tres.bare("gpu", nil, counts.per_node))
    elseif field == "tres_per_task" then
        times = counts.per_node
    elseif field == "tres_per_socket" then
        times = shape.given16(job.sockets_per_node)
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
        times = shape.given16(job.sockets_per_node)
    end
    if not (count and times) then
        refuse("--gpus-per-%s does not say how many GPUs each node has; add %s", field:sub(10),
            field == "tres_per_task" and "--ntasks-per-node" or "--sockets-per-node")
    end
    return tres.parse(tres.bare("gpu", gres_type, count * times))
end

-- All of a job's fraction and GPU items as items per node, and what remains of each other field.
function options.gather(job, per_node, counts)
    local items, rest = {}, {}
    for _, field in ipairs(tres.FIELDS) do
        rest[field] = {}
        local list = field == "tres_per_node" and per_node or job[field] or ""
        tres.check_length(list)
        -- A field that names GPUs twice will be refused, so only its first such item need be compared with others.
        local has_gpu = false
        for _, item in ipairs(tres.split(list)) do
            if field == "tres_per_node" or tres.is_fraction(item) or item.name == "gpu" then
                for _, translated in ipairs({to_per_node(item, field, job, counts)}) do
                    if translated.name == "gpu" and not has_gpu then
                        has_gpu = true
                        options.add(items, translated, field)
                    else
                        items[#items + 1] = translated
                    end
                end
            else
                table.insert(rest[field], item)
            end
        end
    end
    return items, rest
end

return options
