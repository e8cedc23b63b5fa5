-- A retry is an update, which a site's submit rule never sees. So that rule is asked at submission about the larger
-- sizes too, on a copy of the job, and the job grows only while the rule would treat it the same.
local use = ...
local growth = use("growth")
local view = use("view")

local rule_trial = {}

local LOGGERS = {"log_user", "log_error", "log_info", "log_verbose", "log_debug", "log_debug2", "log_debug3",
    "log_debug4", "user_msg", "log"}
-- Stands for nil in a table.
local ABSENT = {}
-- Slurm keeps each of these groups of fields in one place.
local TWINS = {}
for _, names in ipairs({{"pn_min_memory", "min_mem_per_node", "min_mem_per_cpu"}, {"shared", "oversubscribe"},
    {"ntasks_per_tres", "ntasks_per_gpu"}}) do
    for _, name in ipairs(names) do
        TWINS[name] = names
    end
end

local function stand_in(real, read, write)
    local meta = {}
    -- Slurm's own functions find their data there.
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

-- Passes everything on to `real`. It keeps what is `written`, and what each field had `before` that.
local function watched(real, before, written, environment)
    return stand_in(real, function(_, name)
        return name == "environment" and environment or real[name]
    end, function(_, name, value)
        for _, each in ipairs(TWINS[name] or {name}) do
            if before[each] == nil then
                before[each] = stored(real[each])
            end
        end
        real[name], written[name] = value, stored(value)
    end)
end

-- `real` as it was `before`. What is written to it goes to `written` alone.
local function scratch(real, before, written, environment)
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

local function say_nothing() end

local function quietly(work)
    local loggers = {}
    for _, name in ipairs(LOGGERS) do
        loggers[name] = slurm[name]
        rawset(slurm, name, slurm[name] and say_nothing)
    end
    local ran, result = pcall(work)
    for _, name in ipairs(LOGGERS) do
        rawset(slurm, name, loggers[name])
    end
    return ran and result
end

-- Whether two runs of the rule left the same values. Each has only the fields that it wrote.
local function are_alike(one, other, original)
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

-- Follows one submission. The rule, and then ours, must be given `job` of the result in place of the real one.
-- `note_outcome` is to be called between the two, and `allowed` is for retry.apply.
function rule_trial.follow(real, rules, part_list, uid)
    local variables = real.environment or {}
    local before, so_far, outcome = {}, {}, {}
    local variables_before, variables_outcome = {}, {}
    local trial = {job = watched(real, before, so_far, watched(variables, variables_before, variables_outcome))}

    -- Ours writes no variable until the trials are over.
    function trial.note_outcome()
        for name, value in pairs(so_far) do
            outcome[name] = value
        end
    end

    local function is_allowed(shards)
        local written, variables_written = {}, {}
        local copy = scratch(real, before, written, scratch(variables, variables_before, variables_written))
        local shown, finish = view.submission(copy, rules.knows_shards, shards)
        local code = rules.submit(shown, part_list, uid)
        if (code and tonumber(code) or slurm.SUCCESS) ~= slurm.SUCCESS then
            return false
        end
        local sets_size = finish()
        return not sets_size and are_alike(outcome, written, scratch(real, before, {}))
            and are_alike(variables_outcome, variables_written, scratch(variables, variables_before, {}))
    end

    -- Most rules allow the largest size, so that is tried first. A rule that allows a size is taken to allow less.
    function trial.allowed(shards, most)
        local steps = growth.doublings(shards, most)
        local good, bad, next_step = 0, #steps + 1, #steps
        while next_step > good do
            if quietly(function() return is_allowed(steps[next_step]) end) then
                good = next_step
            else
                bad = next_step
            end
            next_step = math.floor((good + bad) / 2)
        end
        return steps[good] or shards
    end

    return trial
end

return rule_trial
