-- One user's history of sizes on disk. It is in StateSaveLocation, which a backup controller shares. Lua cannot set a
-- file's mode, so the files are in a directory that `configure` makes for SlurmUser alone.
--
-- After its header, a file has a line "NAME MIB USED OUTCOME" for each job name, with the result of sizing.next. That
-- line is used only if damage has taken the name's runs. The runs follow in a line "runs NAME
-- ID:MIB:OUTCOME:HAD:SECONDS:ENDED..." for each name, where a run that has a bound ends in ":BOUND". Names are stored
-- as their keys, and the latest comes first.
local use = ...
local settings = use("settings")
local sizing = use("history/sizing")

local history_file = {}

local MOST_NAMES = 100
history_file.MOST_NAMES = MOST_NAMES
local LONGEST_SIZE_LINE, LONGEST_RUNS_LINE, LONGEST_RUN = 64, 1100, 62
local MOST_BYTES = 120000
local WHOLE, INCOMPLETE = "version 1", "version 1 incomplete"
local NO_SUCH_FILE = 2

local function path_of(uid)
    return string.format("%s/fraction_sizes.d/%.0f", settings.state_save_location, uid)
end

-- Version 0.1.0 kept the file here, where other users could read it. `configure` or the next save moves it.
local function public_path_of(uid)
    return string.format("%s/fraction_sizes.%.0f", settings.state_save_location, uid)
end

-- Returns the first bytes of the user's file; or nil if there is none; or nil and why it cannot be read.
local function read(uid)
    local file, problem, code = io.open(path_of(uid))
    if code == NO_SUCH_FILE then
        file, problem, code = io.open(public_path_of(uid))
    end
    if not file then
        return nil, code ~= NO_SUCH_FILE and problem or nil
    end
    local text, failure = file:read(MOST_BYTES)
    file:close()
    if failure then
        return nil, path_of(uid) .. ": " .. failure
    end
    return text or ""
end

-- Parses a line "NAME MIB USED OUTCOME" into its key and size.
local function parse_size(text)
    local key, mib, used, outcome = text:sub(1, LONGEST_SIZE_LINE):match("^(%d+) (%d+) (%d+) (%a+)\n")
    return key, key and {mib = tonumber(mib), used = tonumber(used), outcome = outcome}
end

-- The lines after the header. The last lacks its line break if it was cut short.
local function lines_of(text)
    local lines, position = {}, text:find("\n", 1, true)
    while position and position < #text and #lines < 2 * MOST_NAMES do
        local last = text:find("\n", position + 1, true)
        lines[#lines + 1], position = text:sub(position + 1, last or -1), last
    end
    return lines
end

-- Reads what is left of a damaged line. The size that its name got is more than the peak, so it is safe to use as one.
local function salvage_size(line)
    local key, mib = line:sub(1, LONGEST_SIZE_LINE / 2):match("^(%d+) (%d+) ")
    return key, key and {mib = tonumber(mib), used = tonumber(mib), outcome = "unread"}
end

local function parse(text)
    local found = {keys = {}, sizes = {}, runs = {}}
    local is_whole, has_runs = text:sub(1, #WHOLE + 1) == WHOLE .. "\n", false
    for _, line in ipairs(lines_of(text)) do
        has_runs = has_runs or line:sub(1, 5) == "runs "
        if has_runs then
            local key, runs = line:sub(1, LONGEST_RUNS_LINE):match("^runs (%d+) (.*)\n$")
            if key then
                found.runs[key] = runs
            end
        else
            local key, size = parse_size(line)
            if not key then
                is_whole = false
                key, size = salvage_size(line)
            end
            if key and not found.sizes[key] then
                found.keys[#found.keys + 1], found.sizes[key] = key, size
            end
        end
    end
    found.is_incomplete = not (is_whole and has_runs)
    return found
end

-- Returns a history, or nil and why the file cannot be read. A history has `keys` (the names, latest first), by name
-- their `sizes` and `runs` (as text), and `is_incomplete` if damage may have taken whole names from it.
function history_file.load(uid)
    local text, problem = read(uid)
    if problem then
        return nil, problem
    end
    return text and parse(text) or {keys = {}, sizes = {}, runs = {}}
end

-- A quicker `load` for one name. The result may lack every name but `key`, and may have that name's runs in `parsed`.
function history_file.look_up(uid, key)
    local text, problem = read(uid)
    if not text then
        return not problem and {sizes = {}, runs = {}} or nil, problem
    end
    local _, before = text:find("\nruns " .. key .. " ", 1, true)
    local last = before and text:find("\n", before, true)
    local runs = last and last - before <= LONGEST_RUNS_LINE and text:sub(before + 1, last - 1)
    local parsed = runs and history_file.parse_runs(runs)
    if parsed then
        return {sizes = {}, runs = {}, parsed = parsed}
    end
    local first_runs = not before and text:find("\nruns ", 1, true)
    local is_whole = first_runs and first_runs <= (MOST_NAMES + 1) * LONGEST_SIZE_LINE
        and text:sub(1, first_runs - 1):gsub("\n%d+ %d+ %d+ %a+", "") == WHOLE
    if is_whole and not text:find("\n" .. key .. " ", 1, true) then
        return {sizes = {}, runs = {}}
    end
    return parse(text)
end

-- Parses "ID:MIB:OUTCOME:HAD:SECONDS:ENDED", with an optional ":BOUND". Returns nil if `word` is malformed.
function history_file.parse_run(word)
    local id, mib, outcome, rest = (#word <= LONGEST_RUN and word or ""):match("^(%d+):(%d+):(%a+)(.*)$")
    if not (id and sizing.is_outcome(outcome)) then
        return nil
    end
    local had, seconds, ended = rest:match("^:(%d+):(%d+):(%d+)$")
    local bound = 0
    if rest == "" then
        -- Version 0.1.0 kept one figure, which for a refusal is the limit.
        had, seconds, ended = outcome == "oom" and mib or 0, sizing.LONG_S, 0
        mib = outcome == "oom" and 0 or mib
    elseif not had then
        had, seconds, ended, bound = rest:match("^:(%d+):(%d+):(%d+):(%d+)$")
    end
    return had and {
        id = id, outcome = outcome, mib = tonumber(mib), had_mib = tonumber(had),
        seconds = tonumber(seconds), ended = tonumber(ended), submitted = 0, bound_mib = tonumber(bound),
    }
end

-- The runs as sizing.add keeps them, or nil if there are none or any is damaged.
function history_file.parse_runs(text)
    local runs = {}
    for word in (text or ""):gmatch("%S+") do
        local run = history_file.parse_run(word)
        if not run then
            return nil
        elseif run.ended == 0 then
            -- Version 0.1.0 kept every refusal, in the order of its runs.
            sizing.add(runs, run)
        else
            runs[#runs + 1] = run
        end
    end
    return runs[1] and runs
end

function history_file.format_runs(runs)
    local words = {}
    for index, run in ipairs(runs) do
        words[index] = string.format("%s:%.0f:%s:%.0f:%.0f:%.0f", run.id, run.mib, run.outcome, run.had_mib,
            run.seconds, math.max(run.ended, 1))
        if (run.bound_mib or 0) > 0 then
            words[index] = string.format("%s:%.0f", words[index], run.bound_mib)
        end
    end
    return table.concat(words, " ")
end

local function format(found)
    local count = math.min(#found.keys, MOST_NAMES)
    -- A full history is no longer marked as incomplete, since any names that were lost would have been dropped by now.
    local lines = {found.is_incomplete and count < MOST_NAMES and INCOMPLETE or WHOLE}
    for index = 1, count do
        local key = found.keys[index]
        local size = found.sizes[key]
        lines[#lines + 1] = string.format("%s %.0f %.0f %s", key, size.mib, size.used, size.outcome)
    end
    for index = 1, count do
        local key = found.keys[index]
        lines[#lines + 1] = found.runs[key] and "runs " .. key .. " " .. found.runs[key]
    end
    return table.concat(lines, "\n") .. "\n"
end

-- Returns true, or nil and why the file cannot be written.
function history_file.save(uid, found)
    local path = path_of(uid)
    local file, problem = io.open(path .. ".new", "w")
    if file then
        local _, unwritten = file:write(format(found))
        local _, unclosed = file:close()
        problem = unwritten or unclosed or select(2, os.rename(path .. ".new", path))
    end
    if problem then
        os.remove(path .. ".new")
        return nil, problem
    end
    os.remove(public_path_of(uid))
    return true
end

return history_file
