-- What each user's recent jobs have needed, by job name. Nodes report each run that ends, and history_file.lua stores
-- the runs.
local use = ...
local history_file = use("history/history_file")
local history_key = use("history/history_key")
local refusal = use("lib/refusal")
local sizing = use("history/sizing")

local past_runs = {}

-- How much of a report is read. An agent's longest one is about half as long.
local REPORT_BYTES = 32768
local UNREADABLE = {keys = {}, sizes = {}, runs = {}, is_incomplete = true}
-- While a file cannot be written, this many of a name's latest runs are kept in memory.
local MOST_UNSAVED = 128

-- By uid, the runs that are not in a file yet. A user's entry has `keys` (the names, latest last) and their `runs`.
local unsaved = {}

local function unread_runs(mib)
    return {{id = "0", outcome = "unread", mib = mib, had_mib = 0, seconds = 0, ended = 0}}
end

-- A name's runs in the history `found`. If damage to the file may have lost any, one run with the outcome "unread"
-- stands for what is still known of them.
local function stored_runs(found, key)
    local runs, size = found.parsed or history_file.parse_runs(found.runs[key]), found.sizes[key]
    if runs then
        return runs
    end
    return (size or found.is_incomplete) and unread_runs(size and size.mib or 0) or {}
end

local function all_runs(found, uid, key)
    local runs = stored_runs(found, key)
    for _, run in ipairs(unsaved[uid] and unsaved[uid].runs[key] or {}) do
        sizing.add(runs, run)
    end
    return runs
end

-- A job's size is worked out twice if the site has a rule: to show it to the rule, and then to place the job.
local previewed

-- The runs of one user and name, as sizing.add keeps them. After a call with `is_preview`, the next call for the same
-- runs does not read the file again.
function past_runs.of(uid, key, is_preview)
    local known = previewed
    if is_preview or not (known and known.uid == uid and known.key == key) then
        known = {uid = uid, key = key, runs = all_runs(history_file.look_up(uid, key) or UNREADABLE, uid, key)}
    end
    previewed = is_preview and known or nil
    return known.runs
end

local function remove(list, value)
    for index, each in ipairs(list) do
        if each == value then
            return table.remove(list, index)
        end
    end
end

local function remember(uid, key, run)
    local waiting = unsaved[uid] or {keys = {}, runs = {}}
    unsaved[uid], waiting.runs[key] = waiting, waiting.runs[key] or {}
    table.insert(waiting.runs[key], run)
    if #waiting.runs[key] > MOST_UNSAVED then
        table.remove(waiting.runs[key], 1)
    end
    remove(waiting.keys, key)
    table.insert(waiting.keys, key)
    if #waiting.keys > history_file.MOST_NAMES then
        waiting.runs[table.remove(waiting.keys, 1)] = nil
    end
end

-- Adds a user's unsaved runs to the file. Returns true, or nil and the reason. A file that cannot be read is not
-- replaced, since it may be intact.
local function save(uid)
    local found, problem = history_file.load(uid)
    if not found then
        return nil, problem
    end
    for _, key in ipairs(unsaved[uid].keys) do
        local runs = all_runs(found, uid, key)
        local size = sizing.next(runs, true, 0)
        found.runs[key] = history_file.format_runs(runs)
        found.sizes[key] = {mib = size.mib, used = size.figure_mib, outcome = size.reason}
        remove(found.keys, key)
        table.insert(found.keys, 1, key)
    end
    return history_file.save(uid, found)
end

local function key_of_hex(hex)
    return history_key({name = (hex:gsub("%x%x", function(byte) return string.char(tonumber(byte, 16)) end))})
end

-- Parses one run of a report. Returns the uid, the key of the job's name if it has one, and the run; or nothing if
-- `word` is malformed. The report has the key itself for a fraction, and the name in hexadecimal for a whole-GPU job.
local function parse_report(word)
    local uid, name, submitted, text = word:match("^sf1_ended_(%d+)_(%w+)_(%d+)_(.*)$")
    local run = uid and math.max(#uid, #submitted) <= 10 and history_file.parse_run(text)
    if not run then
        return
    end
    run.submitted = tonumber(submitted)
    if name:find("^x%x*$") then
        return tonumber(uid), key_of_hex(name:sub(2)), run
    elseif #name <= 14 and name:find("^%d+$") then
        return tonumber(uid), name, run
    end
end

-- Adds the runs that node/publish/ended_runs.py lists in the comment of a test submission, and returns the reply. The
-- agent reports them in this way because Slurm shows job_submit no update of a job that has ended.
function past_runs.learn(comment)
    local owners, reply = {}, "the runs are noted"
    previewed = nil
    for word in comment:sub(1, REPORT_BYTES):gmatch("%S+") do
        local uid, key, run = parse_report(word)
        if key then
            remember(uid, key, run)
            owners[uid] = true
        elseif not uid then
            reply = refusal.message("%s is no run's end", word)
        end
    end
    for uid in pairs(owners) do
        local is_saved, problem = save(uid)
        if is_saved then
            unsaved[uid] = nil
        else
            slurm.log_error("%s", refusal.message("slurm-fraction: cannot write the history of sizes of uid %s (%s), "
                .. "so it is kept in memory; run `slurm-fraction check` on the controller", uid, problem))
        end
    end
    return {reply}
end

return past_runs
