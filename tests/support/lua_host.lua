-- Calls a plugin once, as Slurm would, for tests of the parser. `lua lua_host.lua DIR < case` prints the outcome
-- as JSON. Like Slurm's, its job takes no nil, stores "" as nil, and has numbers that are floats.
local case = dofile()
local directory = ...
local messages, log = {}, {}

local function logger(lines)
    return function(...)
        lines[#lines + 1] = string.format(...)
    end
end

rawset(_G, "slurm", {
    SUCCESS = 0, ERROR = -1, ESLURM_ACCESS_DENIED = 2002,
    GRES_ONE_TASK_PER_SHARING = case.has_sharing_flag and 2 ^ 38 or nil,
    GRES_MULT_TASKS_PER_SHARING = case.has_sharing_flag and 2 ^ 39 or nil,
    log_user = logger(messages),
    log_info = logger(messages),
    log_error = logger(case.call == "pre_submit" and messages or log),
})
setmetatable(_G, {__newindex = function(_, name) error("global " .. name) end})

local was_read = {}

local function proxy(fields, keeps_empty)
    return setmetatable({}, {
        __index = function(_, name)
            was_read[name] = 1
            return type(fields[name]) == "number" and fields[name] + 0.0 or fields[name]
        end,
        __newindex = function(_, name, value)
            assert(value ~= nil, "nil for " .. name)
            fields[name] = (value ~= "" or keeps_empty) and value or nil
        end,
    })
end

local function json(value)
    if type(value) == "table" then
        local parts = {}
        for key, item in pairs(value) do
            parts[#parts + 1] = json(tostring(key)) .. ":" .. json(item)
        end
        return "{" .. table.concat(parts, ",") .. "}"
    elseif type(value) == "number" then
        return string.format("%.17g", value)
    end
    return '"' .. value:gsub('[%c"\\]', function(char) return string.format("\\u%04x", char:byte()) end) .. '"'
end

local rules = case.rules and (rawget(_G, "loadstring") or load)("return " .. case.rules)()

local function copy(fields)
    local copied = {}
    for name, value in pairs(fields) do
        copied[name] = type(value) == "table" and copy(value) or value
    end
    return copied
end

-- Each of `case.calls` has a `job`, a `uid` and, for an update, a `record`. Its `text` is a head, a unit to repeat and
-- a tail, for the field that `into` and `field` name.
local function measure()
    local steps = dofile((arg[0]:gsub("lua_host", "lua_steps")))
    local plugin, results = dofile(directory .. "/job_submit.lua")(directory, rules), {}
    for index, call in ipairs(case.calls) do
        call = copy(call)
        local fields = call.into == "environment" and call.job.environment or call[call.into]
        if call.text then
            fields[call.field] = call.text[1] .. call.text[2]:rep(call.repeats) .. call.text[3]
        end
        local job, record = proxy(call.job), call.record and proxy(call.record)
        local count, bytes, kept = steps.of(function()
            if record then
                plugin.modify(job, record, case.partitions, call.uid)
            else
                plugin.submit(job, case.partitions, call.uid)
            end
        end, case.most_steps)
        results[index] = json({steps = count, allocated = bytes, kept = kept})
    end
    print("[[" .. table.concat(results, ",") .. "]," .. json(was_read) .. "," .. json(table.concat(log, "\n")) .. "]")
end

local code
if case.call == "measure" then
    return measure()
elseif case.call == "pre_submit" then
    code = dofile(directory .. "/cli_filter.lua")(directory, rules).pre_submit(proxy(case.job, true), 0)
else
    local plugin = dofile(directory .. "/job_submit.lua")(directory, rules)
    if case.call == "modify" then
        code = plugin.modify(proxy(case.job), proxy(case.record), case.partitions, case.uid)
    else
        for _, earlier in ipairs(case.earlier) do
            if type(earlier) == "string" then
                plugin.submit(proxy({tres_per_node = earlier}), case.partitions, case.uid)
            elseif earlier.command then
                os.execute(earlier.command)
            else
                plugin.submit(proxy(earlier), case.partitions, 0)
            end
            messages[1] = nil
        end
        -- Slurm makes a new table when its jobs have changed. Until then, the old one may point to freed records.
        if case.jobs then
            slurm.jobs = case.is_stale and case.jobs or {}
            plugin.submit(proxy({}), case.partitions, case.uid)
            slurm.jobs = case.jobs
        end
        code = plugin.submit(proxy(case.job), case.partitions, case.uid)
    end
end
print(json({code = code, job = case.job, message = table.concat(messages, "\n"), log = table.concat(log, "\n")}))
