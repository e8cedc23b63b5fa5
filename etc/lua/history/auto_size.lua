-- gpu_mem:auto: chooses a job's size from its owner's earlier runs of the same name, and tells the owner why.
local use = ...
local history_key = use("history/history_key")
local job_fields = use("lib/job_fields")
local past_runs = use("history/past_runs")
local refusal = use("lib/refusal")
local settings = use("settings")
local sizes = use("request/sizes")
local sizing = use("history/sizing")

local auto_size = {}

-- An explanation for each `reason` of sizing.next.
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

local function size_of(job, key, can_retry, is_preview)
    local runs = past_runs.of(job.user_id, key, is_preview)
    local minutes = job.time_limit ~= job_fields.NO_VAL and job.time_limit or 0
    return runs[1] and sizing.next(runs, can_retry, 60 * minutes)
end

-- Returns the job's size, from `least` to `largest` shards, and a note that explains it. `is_preview` says that the
-- size is only to be shown to the site's rule, so that the same job will be sized again.
function auto_size.shards(job, least, largest, can_retry, is_preview)
    local key = history_key(job)
    local size = key and size_of(job, key, can_retry, is_preview)
    local shards = size and sizes.in_shards(size) or 0
    if not (size and size.is_enough) then
        shards = math.max(shards, sizes.in_shards(settings.auto_size, largest))
    end
    local why = size and WHY[size.reason]:format(sizes.format(size.figure_mib)) or key and NEW or UNNAMED
    if shards > largest then
        why = why .. ", and no more can be had here"
    elseif size and (size.reason == "done" or size.reason == "bounded") and not can_retry then
        why = why .. ", and a job that cannot be retried gets more room"
    end
    shards = math.min(math.max(shards, least), largest)
    return shards, refusal.message("%s:auto is %s: ", settings.memory_name, sizes.format_shards(shards)) .. why
end

return auto_size
