-- What each user's recent job names have needed, for gpu_mem:auto. history_file.lua stores it.
local use = ...
local history_file = use("history_file")
local refusal = use("refusal")
local settings = use("settings")
local sizes = use("sizes")
local sizing = use("sizing")

local history = {}

-- Reading more of a name would slow submission.
local NAME_BYTES = 200
-- An agent's longest report has about half as many.
local REPORT_BYTES = 32768
local WHY = {
    done = "your recent runs of this name used up to %s",
    oom = "your last run of this name ran out of memory in %s",
    failed = "your last run of this name failed, so it may need more than the %s seen",
    partial = "no run of this name has yet finished with a known peak",
    unread = "a part of your history cannot be read, so earlier runs of this name may be missing from it",
}
local NEW = "you have no earlier run of this name, and later ones will be sized by this one"
local UNREADABLE = {keys = {}, sizes = {}, runs = {}, is_incomplete = true}

-- The runs that are not in a file yet. A user's entry has `keys` (the names, latest last) and their `runs`, and holds
-- no more than a file would.
local unsaved = {}

local function key_of(name)
    local hash = 0.0
    for index = 1, math.min(#name, NAME_BYTES) do
        hash = (hash * 257 + name:byte(index)) % 17592186044399
    end
    return string.format("%.0f", hash)
end

-- What a job's runs are filed under, as digits, or nil if nothing can be learnt from them.
function history.key(job)
    return key_of(job.name or "")
end

-- A name's runs in a history. Where damage has taken them, one run stands for all that is still known of them.
local function stored_runs(found, key)
    local runs, size = {}, found.sizes[key]
    for _, run in ipairs(history_file.parse_runs(found.runs[key])) do
        runs[#runs + 1] = WHY[run.outcome] and run or nil
    end
    if size and (not runs[1] or select(2, sizing.next(runs)) < size.used) then
        return {{id = "0", mib = size.used, outcome = WHY[size.outcome] and size.outcome or "unread"}}
    elseif found.is_incomplete and not runs[1] then
        return {{id = "0", mib = 0, outcome = "unread"}}
    end
    return runs
end

-- A name's stored and unsaved runs, and the size that follows from them, if there are any.
local function all_runs(found, uid, key)
    local runs = stored_runs(found, key)
    for _, run in ipairs(unsaved[uid] and unsaved[uid].runs[key] or {}) do
        sizing.add(runs, {id = run.id, mib = run.mib, outcome = run.outcome})
    end
    local mib, used, outcome = sizing.next(runs)
    return runs, runs[1] and {mib = mib, used = used, outcome = outcome}
end

local function size_of(uid, key)
    if not unsaved[uid] then
        local size = history_file.size(uid, key)
        if size == false or (size and WHY[size.outcome]) then
            return size
        end
    end
    return (select(2, all_runs(history_file.load(uid) or UNREADABLE, uid, key)))
end

-- The shards for a job on GPUs that take `least` to `largest` of them, and what to tell its owner.
function history.shards(job, least, largest)
    local size = size_of(job.user_id, key_of(job.name or ""))
    local shards = size and sizes.in_shards(size) or 0
    if not size or size.outcome ~= "done" then
        shards = math.max(shards, sizes.in_shards(settings.auto_size, largest))
    end
    local why = size and WHY[size.outcome]:format(sizes.format(size.used)) or NEW
    why = shards > largest and why .. ", and no more can be had here" or why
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
    sizing.add(waiting.runs[key], run)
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
        local runs, size = all_runs(found, uid, key)
        found.runs[key], found.sizes[key] = history_file.format_runs(runs), size
        remove(found.keys, key)
        table.insert(found.keys, 1, key)
    end
    return history_file.save(uid, found)
end

-- Returns the uid, the name's key and the run, or nothing if `word` is malformed.
local function parse_report(word)
    local uid, id, outcome, mib, hex = word:match("^sf1_ended_(%d+)_(%d+)_(%a+)_(%d+)_(%x*)$")
    if WHY[outcome] and math.max(#uid, #id, #mib) <= 10 then
        local name = hex:gsub("%x%x", function(byte) return string.char(tonumber(byte, 16)) end)
        return tonumber(uid), key_of(name), {id = id, mib = tonumber(mib), outcome = outcome}
    end
end

-- Adds the runs that have ended, which node/history.py lists in a trial submission's comment. Returns the reply.
function history.learn(comment)
    local owners, reply = {}, "the runs are noted"
    for word in comment:sub(1, REPORT_BYTES):gmatch("%S+") do
        local uid, key, run = parse_report(word)
        if uid then
            remember(uid, key, run)
            owners[uid] = true
        else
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
