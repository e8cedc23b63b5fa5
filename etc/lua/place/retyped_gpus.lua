-- Keeps a request for whole GPUs of a model, such as gpu:h100:2, working where pools or the planner have given that
-- model's GPUs other GRES types. Such a model is called retyped.
local use = ...
local gpu_needs = use("place/gpu_needs")
local job_scope = use("place/job_scope")
local refuse = use("lib/refusal").raise
local settings = use("settings")
local tres = use("lib/tres")
local type_choice = use("place/type_choice")

local retyped_gpus = {}

local function retyped_model(item)
    local gres_type = item.name == "gpu" and tres.type_and_count(item)
    return gres_type and settings.retyped[gres_type] and gres_type
end

-- Returns how many GPUs the job needs on a node, and whether it needs a type for them, as it does if it names another
-- type too.
local function survey(job, model)
    local per_node, typed_only = 1, false
    for _, field in ipairs(tres.FIELDS) do
        for _, item in ipairs(tres.split(job[field])) do
            local gres_type, count = tres.type_and_count(item)
            if item.name == "gpu" and gres_type and gres_type ~= model then
                typed_only = true
            elseif item.name == "gpu" and field ~= "tres_per_job" then
                per_node = math.max(per_node, count or 1)
            elseif item.name == "gpu" and job.max_nodes and job.max_nodes > 0 then
                per_node = math.max(per_node, math.ceil((count or 1) / job.max_nodes))
            end
        end
    end
    return per_node, typed_only
end

local function retype(job, from, to)
    for _, field in ipairs(tres.FIELDS) do
        local items, changed = tres.split(job[field]), false
        for index, item in ipairs(items) do
            local gres_type, count = tres.type_and_count(item)
            if item.name == "gpu" and gres_type == from and count then
                items[index], changed = tres.item("gpu", to, count), true
            end
        end
        if changed then
            job[field] = tres.join(items)
        end
    end
end

local function choose(scope, model, count, typed_only)
    local need = gpu_needs.of_whole_gpus(model, count, typed_only)
    local gres_type = type_choice.best_type(scope, need, true)
    if gres_type ~= nil then
        return {gres_type = gres_type, excluded = type_choice.unsafe_nodes(gres_type, need)}
    end
    need.typed_only, need.ignored = false, gpu_needs.ignore_all
    if type_choice.best_type(scope, need) ~= nil then
        refuse("gpu:%s: this model is now split into the types %s, and this job needs more than one of them; "
            .. "name each type with its count, as `sinfo -o %G` lists them", model, settings.retyped[model])
    end
    -- No node has enough GPUs of this model, under any type. Slurm refuses the job in its own words.
    return {gres_type = model, excluded = ""}
end

-- Replaces `model` in the job with a GRES type, and returns the nodes to exclude. `stripped` says that srun has left
-- the model out of the job's lists.
local function translate(job, scope, model, stripped)
    local count, typed_only = survey(job, model)
    local choice = scope.recall(string.format("whole %s %.0f %s", tostring(typed_only), count, model), function()
        return choose(scope, model, count, typed_only)
    end)
    retype(job, not stripped and model or nil, choice.gres_type)
    return choice.excluded
end

-- Rewrites the job's GRES, and returns the nodes to exclude. `where` is the job, or a table of the fields that give its
-- scope. `carried` is the model that srun asked for in a mark.
function retyped_gpus.apply(job, where, part_list, carried)
    local lists, done = {}, {}
    local function once(model, stripped)
        if model and settings.retyped[model] and not done[model] then
            done[model] = true
            local nodes = translate(job, job_scope.of(where, part_list), model, stripped)
            if nodes ~= "" then
                lists[#lists + 1] = nodes
            end
        end
    end
    for _, field in ipairs(tres.FIELDS) do
        for _, item in ipairs(tres.split(job[field])) do
            once(retyped_model(item))
        end
    end
    once(carried, true)
    return table.concat(lists, ",")
end

return retyped_gpus
