-- The NVIDIA driver branch that each feature needs.
local drivers = {}

drivers.FIRST_WITH = {sm = 555, ceiling = 615, hard = 615, weight = 620, log = 575}

-- Whether a kind of node is known to have a driver that is too old to log a refusal of memory.
function drivers.lacks_log(kind)
    return kind.driver ~= nil and kind.driver < drivers.FIRST_WITH.log
end

-- The driver branch that the request's options need, and the option that needs it.
function drivers.needed(wanted)
    if wanted.weight then
        return drivers.FIRST_WITH.weight, "gpu_weight"
    elseif wanted.ceiling then
        return drivers.FIRST_WITH.ceiling, "a burst ceiling"
    elseif wanted.mode == "sm" then
        return drivers.FIRST_WITH.sm, "mode:sm"
    end
end

return drivers
