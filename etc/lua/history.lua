-- What each user's recent job names have needed, for gpu_mem:auto. history_file.lua stores it.
local use = ...
local history_file = use("history_file")
local history_key = use("history_key")
local refusal = use("refusal")
local settings = use("settings")
local sizes = use("sizes")
local sizing = use("sizing")

local history = {}

-- An agent's longest report has about half as many.
local REPORT_BYTES = 32768
-- A time limit that the job leaves to its partition.
local NO_VAL = 4294967294
local WHY = {
    done = "your recent runs of this name used up to %s",
    bounded = "your recent runs of this name cannot have used more than %s, though not all their peaks are known",
    full = "your recent runs of this name filled most of %s and did their work in it",
    oom = "your last run of this name ran out of memory in %s",
    earlier = "a recent run of this name ran out of memory in %s",
    failed = "your last run of this name failed, so it may need more than the %s seen",
    failing = "your last two runs of this name failed, the second in %s, and may have been refused memory",
    unsure = "your last run of this name was short and may have been refused memory, "
        .. "so it may need more than the %s seen",
    brief = "your runs of this name were far shorter than this job's time limit, so it may need more than the %s seen",
    partial = "no run of this name has yet finished with a known peak",
    unread = "a part of your history cannot be read, so earlier runs of this name may be missing from it",
}
local NEW = "you have no earlier run of this name, and later ones will be sized by this one"
local UNNAMED = "this job's name is a tool's default or a random id, so no run can be learnt from; "
    .. "give it a --job-name of its own"
local UNREADABLE = {keys = {}, sizes = {}, runs = {}, is_incomplete = true}
-- While a file cannot be written, the oldest of a name's unsaved runs make way beyond this number.
local MOST_UNSAVED = 128

-- The runs that are not in a file yet. A user's entry has `keys` (the names, latest last) and their `runs`.
local unsaved = {}

-- What a job's runs are filed under, as digits, or nil if nothing can be learnt from them.
history.key = history_key

local function unread(mib)
    return {{id = "0", outcome = "unread", mib = mib, had_mib = 0, seconds = 0, ended = 0}}
end

-- A name's runs in a history. Where damage has taken any, one run stands for all that is still known of them.
local function stored_runs(found, key)
    local runs, size = found.parsed or history_file.parse_runs(found.runs[key]), found.sizes[key]
    if runs then
        return runs
    end
    return (size or found.is_incomplete) and unread(size and size.mib or 0) or {}
end

local function all_runs(found, uid, key)
    local runs = stored_runs(found, key)
    for _, run in ipairs(unsaved[uid] and unsaved[uid].runs[key] or {}) do
        sizing.add(runs, run)
    end
    return runs
end

local function size_of(job, key, can_retry)
    local runs = all_runs(history_file.look_up(job.user_id, key) or UNREADABLE, job.user_id, key)
    local minutes = job.time_limit ~= NO_VAL and job.time_limit or 0
    return runs[1] and sizing.next(runs, can_retry, 60 * minutes)
end

-- The shards for a job on GPUs that take `least` to `largest` of them, and what to tell its owner.
function history.shards(job, least, largest, can_retry)
    local key = history.key(job)
    local size = key and size_of(job, key, can_retry ~= false)
    local shards = size and sizes.in_shards(size) or 0
    if not (size and size.is_enough) then
        shards = math.max(shards, sizes.in_shards(settings.auto_size, largest))
    end
    local why = size and WHY[size.reason]:format(sizes.format(size.figure_mib)) or key and NEW or UNNAMED
    if shards > largest then
        why = why .. ", and no more can be had here"
    elseif size and (size.reason == "done" or size.reason == "bounded") and can_retry == false then
        why = why .. ", and a job that cannot be retried gets more room"
    end
    shards = math.min(math.max(shards, least), largest)
    return shards, refusal.message("%s:auto is %s: ", settings.memory_name, sizes.format_shards(shards)) .. why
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

-- Returns true, or nil and why not. A file that cannot be read is not replaced, since it may be whole.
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
    return history.key({name = (hex:gsub("%x%x", function(byte) return string.char(tonumber(byte, 16)) end))})
end

-- Returns the uid, the name's key if it has one, and the run; or nothing if `word` is malformed.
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

-- Adds the runs that have ended, which node/publish/ended_runs.py lists in a trial submission's comment. Returns the reply.
function history.learn(comment)
    local owners, reply = {}, "the runs are noted"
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

return history
