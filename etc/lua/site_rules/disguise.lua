-- A site's own rules were written for whole GPUs, so they see a fraction as the request for the GPUs that it lies on,
-- such as gres/gpu:h100:1. The field `fraction` gives them its size and mode.
local use = ...
local drivers = use("request/drivers")
local parser = use("request/parser")
local settings = use("settings")
local sizes = use("request/sizes")
local tres = use("lib/tres")

local disguise = {}

-- The items as one list, or false if there are none, which is how proxies.overlay takes an unset field.
function disguise.text_of(items)
    return #items > 0 and tres.join(items)
end

-- The shards of the largest GPU that a request could get, and whether any such GPU's driver cannot log a refusal.
function disguise.largest_gpu(wanted)
    local most, may_lack_log = 0, false
    for _, kind in ipairs(settings.kinds) do
        for _, group in ipairs(kind.gpus) do
            if (wanted.model or group.model) == group.model and group.shards > 0 then
                most, may_lack_log = math.max(most, group.shards), may_lack_log or drivers.lacks_log(kind)
            end
        end
    end
    return most, may_lack_log
end

-- A request's size in shards, without a look at the history, which a client cannot read. gpu_mem:auto counts as the
-- site's default size, and a share as that part of the largest GPU.
function disguise.shards(wanted)
    local size = wanted.size.auto and settings.auto_size or wanted.size
    return sizes.in_shards(size, size.share and disguise.largest_gpu(wanted))
end

-- The request in `items`. One that our own rule would refuse is shown as one GPU, since the site's rule may yet correct
-- it.
function disguise.parse(items)
    local ok, wanted = pcall(parser.preview, items)
    return ok and wanted or {gpus = 1, mode = "timeslice", size = {shards = 0}}
end

-- Returns the list of GRES to show for a fraction's items, a function `restore`, and the value of the field `fraction`.
-- `restore` turns the list that the rule has left into the job's items, and also returns whether the rule has written a
-- fraction of its own. `how` may have `knows_shards`, `is_trial`, and `has_count` if another option counts the GPUs.
function disguise.apply(items, wanted, shards, how)
    local gpu = not how.has_count and tres.item("gpu", wanted.model, wanted.gpus)
    local shard = how.knows_shards and tres.item("shard", wanted.model, shards)
    local list = {gpu or nil}
    for _, item in ipairs(items) do
        if not (tres.is_fraction(item) or (gpu and item.name == "gpu")) then
            list[#list + 1] = item
        end
    end
    if shard then
        list[#list + 1] = shard
    end

    local function restore(text)
        local kept, has_gpu, same_gpu, has_own = {}, not gpu, false, false
        for _, item in ipairs(tres.split(text or nil)) do
            has_gpu = has_gpu or item.name == "gpu"
            if gpu and not same_gpu and item.bare == gpu.bare then
                same_gpu = true
            elseif not (shard and item.bare == shard.bare) then
                has_own = has_own or tres.is_fraction(item)
                kept[#kept + 1] = item
            end
        end
        for _, item in ipairs(items) do
            if (item.name == "gpu" and same_gpu) or (tres.is_fraction(item) and has_gpu and not has_own) then
                kept[#kept + 1] = item
            end
        end
        return kept, has_own
    end
    local fraction = {mib = shards * settings.shard_mib, mode = wanted.mode, is_trial = how.is_trial == true}
    return disguise.text_of(list), restore, fraction
end

return disguise
