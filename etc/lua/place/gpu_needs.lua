-- Which GPUs suit a job. type_choice.lua takes a `need`, which has:
--   count               the GPUs that the job needs on each node
--   suits(kind, group)  whether the GPUs of a group, on a node of that kind, can honour the request
--   ignored(group)      optional: whether unsuitable GPUs do no harm, since Slurm would not pick them
--   whole               optional: whether GPUs that have no shards count too
--   typed_only          optional: whether the job must name a GRES type
local use = ...
local drivers = use("request/drivers")
local settings = use("settings")

local gpu_needs = {}

-- An MPS server takes 48 clients on the oldest drivers that we serve, and then refuses a job that Slurm admitted.
local MPS_CLIENTS = 48

-- The smallest fraction that a group's GPUs take in this mode.
function gpu_needs.least_shards(group, mode)
    return math.max(settings.min_shards, mode == "sm" and math.floor(group.shards / (MPS_CLIENTS + 1)) + 1 or 0)
end

-- Whether a kind of node may take fractions at a site that demands hard caps. An unknown driver counts as new enough.
function gpu_needs.can_cap(kind)
    return not (settings.hard_only and kind.driver and kind.driver < drivers.FIRST_WITH.hard)
end

function gpu_needs.in_pool(group, mode)
    return group.mode == nil or group.mode == mode
end

-- The need of a fraction whose `shards` and `limit` (in shards) are settled.
function gpu_needs.of_fraction(fraction)
    local driver = drivers.needed(fraction)
    return {
        count = fraction.gpus,
        suits = function(kind, group)
            return gpu_needs.in_pool(group, fraction.mode)
                and group.shards >= fraction.limit
                and fraction.shards >= gpu_needs.least_shards(group, fraction.mode)
                and (fraction.gpu_shards or group.shards) == group.shards
                and (fraction.model or group.model) == group.model
                and (not driver or (kind.driver or 0) >= driver)
                and gpu_needs.can_cap(kind)
        end,
        -- Slurm passes over a GPU that is too small.
        ignored = function(group)
            return group.shards < fraction.shards
        end,
    }
end

-- The need of a job that asks for `count` whole GPUs of one model on each node.
function gpu_needs.of_whole_gpus(model, count, typed_only)
    local function suits(_, group)
        return group.model == model
    end
    return {count = count, whole = true, typed_only = typed_only, suits = suits}
end

-- Whether the nodes of a kind take fractions.
function gpu_needs.is_shared(kind)
    return kind.gpus[1].shards > 0
end

-- The need of a whole-GPU job that must stay off the nodes that take fractions.
gpu_needs.OF_UNSHARED_NODES = {count = 1, whole = true, suits = function(kind) return not gpu_needs.is_shared(kind) end}

-- An `ignored` function that makes a node count if it has enough suitable GPUs, whatever else it has.
function gpu_needs.ignore_all()
    return true
end

return gpu_needs
