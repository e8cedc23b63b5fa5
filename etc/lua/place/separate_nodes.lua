-- Keeps whole-GPU jobs off the nodes that take fractions, at a site whose fraction.yaml has `mix_whole_gpus: false`.
-- The settings call that `apart`.
local use = ...
local cluster = use("place/cluster")
local gpu_needs = use("place/gpu_needs")
local job_fields = use("lib/job_fields")
local refuse = use("lib/refusal").raise
local tres = use("lib/tres")
local type_choice = use("place/type_choice")

local separate_nodes = {}

function separate_nodes.wants_gpus(job)
    for _, field in ipairs(tres.FIELDS) do
        for _, item in ipairs(tres.split(job[field])) do
            if item.name == "gpu" and select(2, tres.type_and_count(item)) ~= 0 then
                return true
            end
        end
    end
    return job_fields.given16(job.ntasks_per_tres) ~= nil
end

-- Refuses a whole-GPU job that could run only on nodes for fractions, since Slurm's own refusal would not say why.
function separate_nodes.check(scope)
    local remedy = "; ask for one, as in --gres=gpu_frac:50, or choose "
    for _, node in ipairs(scope.nodes or {}) do
        local kind = cluster.kind_of(node)
        if kind and gpu_needs.is_shared(kind) then
            refuse("node %s gives out only fractions of its GPUs" .. remedy .. "another node", node)
        end
    end
    for _, kind in ipairs(scope.kinds) do
        if not gpu_needs.is_shared(kind) then
            return
        end
    end
    if scope.kinds[1] then
        refuse("the nodes %s give out only fractions of their GPUs" .. remedy .. "another partition", scope.where)
    end
end

-- The nodes that a whole-GPU job must exclude, in every partition.
function separate_nodes.excluded(scope)
    return scope.recall("shared nodes", function()
        return type_choice.unsafe_nodes(false, gpu_needs.OF_UNSHARED_NODES)
    end)
end

return separate_nodes
