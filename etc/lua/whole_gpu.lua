-- Keeps gpu:h100:2 working where pools or the planner have given the h100s other types.
local use = ...
local reach = use("reach")
local refuse = use("refusal").raise
local settings = use("settings")
local tres = use("tres")

local whole_gpu = {}

local function retyped_model(item)
    local gres_type = item.name == "gpu" and tres.type_and_count(item)
    return gres_type and settings.retyped[gres_type] and gres_type
end

-- The retyped model that a list asks for, or nil.
function whole_gpu.model_in(list)
    for _, item in ipairs(tres.split(list)) do
        if retyped_model(item) then
            return retyped_model(item)
        end
    end
end

-- A job that names one retyped model and other GPUs too needs a type for each.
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
    local function suits(_, group)
        return group.model == model
    end
    local need = {count = count, whole = true, typed_only = typed_only, suits = suits}
    local gres_type = reach.best_type(scope, need, true)
    if gres_type ~= nil then
        return {gres_type = gres_type, excluded = reach.excluded(gres_type, need)}
    end
    if reach.best_type(scope, {count = count, whole = true, suits = suits, ignored = reach.always}) ~= nil then
        refuse("gpu:%s: this model is now split into the types %s, and this job needs more than one of them; "
            .. "name each type with its count, as `sinfo -o %G` lists them", model, settings.retyped[model])
    end
    -- There are no such GPUs, nor were there before. Slurm says so in its own words.
    return {gres_type = model, excluded = ""}
end

-- The nodes to exclude, once `model` has been replaced in the job. `stripped`: srun has left the type out.
local function translate(job, scope, model, stripped)
    local count, typed_only = survey(job, model)
    local choice = scope.recall(string.format("whole %s %.0f %s", tostring(typed_only), count, model), function()
        return choose(scope, model, count, typed_only)
    end)
    retype(job, not stripped and model or nil, choice.gres_type)
    return choice.excluded
end

-- Rewrites the job's GRES, and returns the nodes to exclude. `carried` is the model that srun asked for.
function whole_gpu.apply(job, scope_of, carried)
    local lists, done = {}, {}
    local function once(model, stripped)
        if model and settings.retyped[model] and not done[model] then
            done[model] = true
            local nodes = translate(job, scope_of(), model, stripped)
            lists[#lists + 1] = nodes ~= "" and nodes or nil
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

return whole_gpu
