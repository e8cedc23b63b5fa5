-- What each user's recent job names have needed, for gpu_mem:auto.
--
-- A user has one small file in StateSaveLocation, which only slurmctld writes and a backup controller shares. It has
-- a line "NAME MIB USED OUTCOME" for each name, from sizing.next, and after those a line "runs NAME RUN..." for each.
-- Names are stored as numbers.
local use = ...
local refusal = use("refusal")
local settings = use("settings")
local sizes = use("sizes")
local sizing = use("sizing")

local history = {}

local MOST_NAMES = 100
-- Enough for the lines that a submission needs.
local SIZES_BYTES = 4096
-- Reading more of a name would slow submission.
local NAME_BYTES = 200
local WHY = {
    done = "your recent runs of this name used up to %s",
    oom = "your last run of this name ran out of memory in %s",
    failed = "your last run of this name failed, so it may need more than the %s seen",
    partial = "no run of this name has yet finished with a known peak",
}
local NEW = "you have no earlier run of this name, and later ones will be sized by this one"

local function path_of(job)
    return string.format("%s/fraction_sizes.%.0f", settings.state_save_location, job.user_id)
end

local function key_of(job)
    local name, hash = job.name or "", 0.0
    for index = 1, math.min(#name, NAME_BYTES) do
        hash = (hash * 257 + name:byte(index)) % 17592186044399
    end
    return string.format("%.0f", hash)
end

local function read(job, amount)
    local file = io.open(path_of(job))
    local text = file and file:read(amount)
    if file then
        file:close()
    end
    return text or ""
end

-- The shards for a job on GPUs that take `least` to `largest` of them, and what to tell its owner.
function history.shards(job, least, largest)
    local text = read(job, SIZES_BYTES)
    local _, at = text:find("\n" .. key_of(job) .. " ", 1, true)
    local mib, used, outcome = text:match("^(%d+) (%d+) (%a+)", at and at + 1 or #text + 1)
    local shards = WHY[outcome] and sizes.in_shards({mib = tonumber(mib)}) or 0
    if outcome ~= "done" then
        shards = math.max(shards, sizes.in_shards(settings.auto_size, largest))
    end
    local why = WHY[outcome] and WHY[outcome]:format(sizes.format(tonumber(used))) or NEW
    why = shards > largest and why .. ", and no more can be had here" or why
    shards = math.min(math.max(shards, least), largest)
    return shards, refusal.message("%s:auto is %s: ", settings.memory_name, sizes.format_shards(shards)) .. why
end

local function add_run(told)
    local uid, job_id, ending, used, hex = told:match("^sf1_ended_(%d+)_(%d+)_(%a+)_(%d+)_(%x*)$")
    if not WHY[ending] then
        refusal.raise("this is no run's end")
    end
    local job = {user_id = tonumber(uid)}
    job.name = hex:gsub("%x%x", function(byte) return string.char(tonumber(byte, 16)) end)
    local key, text, runs = key_of(job), read(job, "*a"), {}
    for id, mib, outcome in (text:match("\nruns " .. key .. " ([^\n]*)") or ""):gmatch("(%d+):(%d+):(%a+)") do
        runs[#runs + 1] = WHY[outcome] and {id = id, mib = tonumber(mib), outcome = outcome} or nil
    end
    sizing.add(runs, {id = job_id, mib = tonumber(used), outcome = ending})
    local sized, listed = {string.format("\n%s %.0f %.0f %s", key, sizing.next(runs))}, {"\nruns " .. key}
    for _, run in ipairs(runs) do
        listed[1] = string.format("%s %s:%.0f:%s", listed[1], run.id, run.mib, run.outcome)
    end
    for line, word, name in text:gmatch("(\n(%a*) ?(%d+) [^\n]*)") do
        local lines = word == "" and sized or listed
        lines[#lines + 1] = name ~= key and #lines < MOST_NAMES and line or nil
    end
    local path = path_of(job)
    local file = assert(io.open(path .. ".new", "w"))
    local written = file:write("version 1", table.concat(sized), table.concat(listed), "\n")
    assert(file:close() and written and os.rename(path .. ".new", path), "cannot write " .. path)
end

-- Adds the runs that have ended, which node/history.py lists in a trial submission's comment. Returns the reply.
function history.learn(trial)
    for told in trial.comment:gmatch("%S+") do
        add_run(told)
    end
    return {"the runs are noted"}
end

return history
