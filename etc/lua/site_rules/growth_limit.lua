-- How far the site's submit rule lets a job grow. A retry is an update, which that rule never sees. It is therefore
-- asked at submission about the larger sizes too, on a copy of the job, and the job grows only while the rule would
-- treat it the same.
local use = ...
local growth = use("place/growth")
local proxies = use("site_rules/proxies")
local shown_job = use("site_rules/shown_job")

local growth_limit = {}

local LOGGERS = {"log_user", "log_error", "log_info", "log_verbose", "log_debug", "log_debug2", "log_debug3",
    "log_debug4", "user_msg", "log"}

local function say_nothing() end

-- Runs `work` with Slurm's log functions silenced. An error counts as false.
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

-- Follows one submission. The site's rule, and then ours, must be given the result's `job` in place of the real one.
-- `note_outcome` is to be called between the two, and `allowed` is for submit/retry_setup.lua.
function growth_limit.follow(real, rules, part_list, uid)
    local variables = real.environment or {}
    local before, so_far, outcome = {}, {}, {}
    local variables_before, variables_outcome = {}, {}
    local watched_variables = proxies.watched(variables, variables_before, variables_outcome)
    local limit = {job = proxies.watched(real, before, so_far, watched_variables)}

    -- Records what the site's rule has written. Its variables need no copy, since our rule writes none before `allowed`
    -- is called.
    function limit.note_outcome()
        for name, value in pairs(so_far) do
            outcome[name] = value
        end
    end

    local function is_allowed(shards)
        local written, variables_written = {}, {}
        local variables_copy = proxies.scratch(variables, variables_before, variables_written)
        local copy = proxies.scratch(real, before, written, variables_copy)
        local shown, finish = shown_job.submission(copy, shown_job.read(copy), rules.knows_shards, shards)
        local code = rules.submit(shown, part_list, uid)
        if (code and tonumber(code) or slurm.SUCCESS) ~= slurm.SUCCESS then
            return false
        end
        local sets_size = finish()
        return not sets_size and proxies.are_alike(outcome, written, real, before)
            and proxies.are_alike(variables_outcome, variables_written, variables, variables_before)
    end

    -- The largest of the doublings from `shards` to `most` that the rule allows. Most rules allow the largest size, so
    -- that is tried first. A rule that allows a size is taken to allow every smaller one.
    function limit.allowed(shards, most)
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

    return limit
end

-- Stands in for `allowed` if the site's rule has itself given a job retries. That job was not followed, so the rule
-- cannot be asked about its larger sizes, and it may not grow.
function growth_limit.allow_none(shards)
    return shards
end

return growth_limit
