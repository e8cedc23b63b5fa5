-- Tables that stand in for a job, or for a client's options, so that we control what a site's rule reads and writes.
local proxies = {}

-- Stands for nil in a table.
local ABSENT = {}
-- The fields in each of these groups are one field inside Slurm, so writing one changes the others.
local ALIASES = {}
for _, names in ipairs({{"pn_min_memory", "min_mem_per_node", "min_mem_per_cpu"}, {"shared", "oversubscribe"},
    {"ntasks_per_tres", "ntasks_per_gpu"}}) do
    for _, name in ipairs(names) do
        ALIASES[name] = names
    end
end

-- A rule's values for these are dropped for a fraction: the GPU's clock is shared, and a step in a fraction cannot have
-- the others.
local PER_GPU = {}
for name in ("tres_freq mem-per-gpu cpus-per-gpu ntasks-per-gpu gpu-freq gpu-bind"):gmatch("%S+") do
    PER_GPU[name] = true
end

local function stand_in(real, read, write)
    local meta = {}
    -- Slurm's own functions find the job's C data in its metatable.
    for key, value in pairs(getmetatable(real) or {}) do
        meta[key] = value
    end
    meta.__index, meta.__newindex = read, write
    return setmetatable({}, meta)
end

local function stored(value)
    if value == nil or value == "" then
        return ABSENT
    end
    return value
end

local function loaded(value)
    if value ~= ABSENT then
        return value
    end
end

-- A proxy that passes everything on to `real`. It records what is `written`, and what each field had `before` that.
-- `environment` is the proxy for the job's variables.
function proxies.watched(real, before, written, environment)
    return stand_in(real, function(_, name)
        return name == "environment" and environment or real[name]
    end, function(_, name, value)
        for _, each in ipairs(ALIASES[name] or {name}) do
            if before[each] == nil then
                before[each] = stored(real[each])
            end
        end
        real[name], written[name] = value, stored(value)
    end)
end

-- A proxy that shows `real` as it was `before`. What is written to it goes only to `written`.
function proxies.scratch(real, before, written, environment)
    return stand_in(real, function(_, name)
        if written[name] ~= nil then
            return loaded(written[name])
        elseif before[name] ~= nil then
            return loaded(before[name])
        end
        return name == "environment" and environment or real[name]
    end, function(_, name, value)
        written[name] = stored(value)
    end)
end

-- Whether two runs of the rule left the same values in `real`. Each of `one` and `other` has only the fields that its
-- run wrote.
function proxies.are_alike(one, other, real, before)
    local original = proxies.scratch(real, before, {})
    for _, pair in ipairs({{one, other}, {other, one}}) do
        for name, value in pairs(pair[1]) do
            local counterpart = pair[2][name]
            if value ~= (counterpart == nil and stored(original[name]) or counterpart) then
                return false
            end
        end
    end
    return true
end

-- A proxy that shows the values in `shown`, where false stands for nil, in place of those of `real`. Changes to those
-- fields stay in `shown`, and the second result names them. `alias` is the field that `gres` is another name for.
function proxies.overlay(real, shown, alias)
    local changed = {}
    local function read(_, name)
        name = name == "gres" and alias or name
        if shown[name] == nil then
            return real[name]
        end
        return shown[name] or nil
    end
    local function write(_, name, value)
        name = name == "gres" and alias or name
        if shown[name] ~= nil or (shown.fraction and PER_GPU[name]) then
            value = value ~= "" and value or false
            shown[name], changed[name] = value, changed[name] or value ~= shown[name]
        else
            real[name] = value
        end
    end
    return stand_in(real, read, write), changed
end

return proxies
