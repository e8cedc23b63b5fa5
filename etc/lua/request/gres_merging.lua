-- Merges the values of several --gres options. In Slurm each replaces the one before it: the script's, then the
-- environment's, then the command line's. A user who adds a size means to keep the script's GPUs and other GRES, so a
-- value that has a fraction and no `gpu` adds to the earlier ones.
local use = ...
local tres = use("lib/tres")

local gres_merging = {}

-- A fraction replaces these earlier items, as it replaces an earlier fraction.
local SUPERSEDED = {none = true, mps = true, ["gpu:0"] = true}
-- The text of the mark `unread` begins with this if sbatch was given --ignore-pbs.
gres_merging.IGNORES_PBS = "ignore-pbs "

function gres_merging.without_prefixes(list)
    return tres.join(tres.split(list), "bare")
end

-- Whether a value adds to the earlier ones instead of replacing them.
function gres_merging.is_addition(value)
    local has_fraction = false
    for _, item in ipairs(tres.split(value)) do
        if item.name == "gpu" then
            return false
        end
        has_fraction = has_fraction or tres.is_fraction(item)
    end
    return has_fraction
end

-- The items that the last of `values` takes over from those before it.
function gres_merging.kept_items(values)
    local kept, named = {}, {}
    for index = #values, 1, -1 do
        local items = tres.split(values[index])
        for _, item in ipairs(index < #values and items or {}) do
            if not (named[item.name] or tres.is_fraction(item) or SUPERSEDED[item.name] or SUPERSEDED[item.bare]) then
                kept[#kept + 1] = item
            end
        end
        if not gres_merging.is_addition(values[index]) then
            break
        end
        for _, item in ipairs(items) do
            named[item.name] = true
        end
    end
    return kept
end

-- What `values` come to, as one --gres.
function gres_merging.merge(values)
    local kept, last = gres_merging.kept_items(values), gres_merging.without_prefixes(values[#values])
    return #kept > 0 and tres.join(kept, "bare") .. "," .. last or last
end

-- Whether a component's values ask for a GPU, whole or shared.
function gres_merging.asks_for_gpu(values)
    for _, item in ipairs(tres.split(values[1] and gres_merging.merge(values))) do
        if tres.is_fraction(item) or item.name == "mps" or (item.name == "gpu" and item.bare ~= "gpu:0") then
            return true
        end
    end
    return values.counts_gpus
end

return gres_merging
