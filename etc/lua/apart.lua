-- Keeps whole-GPU jobs off the nodes that take fractions, where the two kinds must not mix.
local use = ...
local cluster = use("cluster")
local refuse = use("refusal").raise
local settings = use("settings")
local shape = use("shape")
local tres = use("tres")

local apart = {}

local function is_shared(kind)
    return kind ~= nil and kind.gpus[1].shards > 0
end

function apart.wants_gpus(job)
    for _, field in ipairs(tres.FIELDS) do
        for _, item in ipairs(tres.split(job[field])) do
            if item.name == "gpu" and select(2, tres.type_and_count(item)) ~= 0 then
                return true
            end
        end
    end
    return shape.given16(job.ntasks_per_tres) ~= nil
end

-- Slurm's own refusal would not say why.
function apart.check(scope)
    local remedy = "; ask for one, as in --gres=gpu_frac:50, or choose "
    for _, node in ipairs(scope.nodes or {}) do
        if is_shared(cluster.kind_of(node)) then
            refuse("node %s gives out only fractions of its GPUs" .. remedy .. "another node", node)
        end
    end
    for _, kind in ipairs(scope.kinds) do
        if not is_shared(kind) then
            return
        end
    end
    if scope.kinds[1] then
        refuse("the nodes %s give out only fractions of their GPUs" .. remedy .. "another partition", scope.where)
    end
end

function apart.excluded(scope)
    return scope.recall("apart", function()
        local lists = {}
        for _, kind in ipairs(settings.kinds) do
            lists[#lists + 1] = is_shared(kind) and kind.present ~= "" and kind.present or nil
        end
        return table.concat(lists, ",")
    end)
end

return apart
