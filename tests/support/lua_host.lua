-- Calls the plugins as Slurm would. Run it as `lua lua_host.lua SHIPPED`, where SHIPPED is etc/lua.
--
-- Each line of input is a case, as a Lua table, and is answered by a line of JSON. Each case loads its plugin anew.
-- Like Slurm's, its job takes no nil, stores "" as nil, and has numbers that are floats.
local shipped = ...
local support = arg[0]:match("^(.*)/")
local compile = rawget(_G, "loadstring") or load
local case, messages, log, was_read

-- A site's directory has only its own files, such as settings.lua. The shipped ones are compiled once for all cases.
local real_loadfile, chunks = loadfile, {}

function loadfile(path)
    local own = io.open(path)
    if own then
        own:close()
        return real_loadfile(path)
    end
    local name = path:sub(#case.directory + 1)
    chunks[name] = chunks[name] or assert(real_loadfile(shipped .. name))
    return chunks[name]
end

function dofile(path)
    return assert(loadfile(path))()
end

function os.getenv(name)
    return case.env[name]
end

setmetatable(_G, {__newindex = function(_, name) error("global " .. name) end})

local function logger(lines)
    return function(...)
        lines[#lines + 1] = string.format(...)
    end
end

local function new_slurm()
    return {
        SUCCESS = 0, ERROR = -1, ESLURM_ACCESS_DENIED = 2002,
        GRES_ONE_TASK_PER_SHARING = case.has_sharing_flag and 2 ^ 38 or nil,
        GRES_MULT_TASKS_PER_SHARING = case.has_sharing_flag and 2 ^ 39 or nil,
        log_user = logger(messages),
        log_info = logger(messages),
        log_error = logger(case.call == "pre_submit" and messages or log),
    }
end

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

local function copy(fields)
    local copied = {}
    for name, value in pairs(fields) do
        copied[name] = type(value) == "table" and copy(value) or value
    end
    return copied
end

-- The module that a frame of the stack belongs to. Those of lib/ do not count, since they act for their caller.
local function module_of(frame)
    local name = frame.source:sub(1, #shipped + 1) == "@" .. shipped and frame.source:sub(#shipped + 3, -5)
    return name and not name:find("^lib/") and name
end

-- A hook that notes which module calls which, and which modules are loaded.
local function note_call()
    local frame = debug.getinfo(2, "S")
    local callee, level = module_of(frame), 3
    if callee and frame.what == "main" then
        case.trace.loaded[callee] = 1
        return
    end
    while callee and debug.getinfo(level, "S") do
        local caller = module_of(debug.getinfo(level, "S"))
        if caller then
            case.trace.calls[caller .. " " .. callee] = 1
            return
        end
        level = level + 1
    end
end

local function load_plugin(name)
    local rules = case.rules and assert(compile("return " .. case.rules))()
    local plugin = dofile(case.directory .. "/" .. name .. ".lua")(case.directory, rules)
    if case.trace then
        debug.sethook(note_call, "c")
    end
    return plugin
end

local function outcome(code)
    debug.sethook()
    local message, logged = table.concat(messages, "\n"), table.concat(log, "\n")
    return json({code = code, job = case.job, message = message, log = logged, trace = case.trace})
end

local calls = {}

function calls.pre_submit()
    return outcome(load_plugin("cli_filter").pre_submit(proxy(case.job, true), 0))
end

function calls.modify()
    return outcome(load_plugin("job_submit").modify(proxy(case.job), proxy(case.record), case.partitions, case.uid))
end

function calls.submit()
    local plugin = load_plugin("job_submit")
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
    return outcome(plugin.submit(proxy(case.job), case.partitions, case.uid))
end

function calls.evaluate()
    local use = dofile(case.directory .. "/lib/loader.lua")(case.directory)
    local unpack = rawget(table, "unpack") or rawget(_G, "unpack")
    return json(assert(compile(case.code))(use, unpack(case.values)))
end

local steps

-- Each of `case.calls` has a `job`, a `uid` and, for an update, a `record`. Its `text` is a head, a unit to repeat and
-- a tail, for the field that `into` and `field` name. Collecting garbage is slow, so a call that `is_setup` goes
-- without, and only its steps are exact.
function calls.measure()
    steps = steps or dofile(support .. "/lua_steps.lua")
    local plugin, results = load_plugin("job_submit"), {}
    for index, call in ipairs(case.calls) do
        call = copy(call)
        local fields = call.into == "environment" and call.job.environment or call[call.into]
        if call.text then
            fields[call.field] = call.text[1] .. call.text[2]:rep(call.repeats) .. call.text[3]
        end
        local job, record = proxy(call.job), call.record and proxy(call.record)
        if not call.is_setup then
            collectgarbage()
        end
        local count, bytes, kept = steps.of(function()
            if record then
                plugin.modify(job, record, case.partitions, call.uid)
            else
                plugin.submit(job, case.partitions, call.uid)
            end
        end, case.most_steps)
        results[index] = json({steps = count, allocated = bytes, kept = kept})
    end
    return "[[" .. table.concat(results, ",") .. "]," .. json(was_read) .. "," .. json(table.concat(log, "\n")) .. "]"
end

for line in io.lines() do
    case, messages, log, was_read = assert(compile("return " .. line))(), {}, {}, {}
    rawset(_G, "slurm", new_slurm())
    package.preload.posix, package.loaded.posix = nil, nil
    io.write(calls[case.call](), "\n")
    io.flush()
end
