-- The job_submit plugin, which runs inside slurmctld. The job_submit_entry.lua that `configure` writes calls
--   local plugin = dofile(DIR .. "/job_submit.lua")(DIR, rules)
-- and Slurm then calls plugin.submit and plugin.modify. `rules` may have the site's own `submit` and `modify`, and
-- `knows_shards` if the site's script mentions shards.

-- The value of ESLURM_INVALID_GRES, which Slurm 22.05 does not show to Lua.
local INVALID_GRES_ON_22_05 = 2072
-- A job that a federation forwards has been accepted once, so its TresPerSocket is no longer than this.
local LONGEST_FORWARDED = 1024
-- Every module that this file calls, apart from lib/chain and lib/guard.
local MODULES = {
    "history/past_runs", "lib/is_admin", "request/retryable", "site_rules/growth_limit", "site_rules/shown_job",
    "submit/federation", "submit/new_job", "submit/piped_script", "submit/truncation", "update/job_update",
    "update/refused_updates",
}

return function(directory, rules)
    local use = dofile(directory .. "/lib/loader.lua")(directory)
    local chain, guard = use("lib/chain"), use("lib/guard")
    local INVALID_GRES = slurm.ESLURM_INVALID_GRES or INVALID_GRES_ON_22_05
    rules = rules or {}

    -- slurmctld keeps this plugin while `configure` replaces and deletes its files, so all of them are loaded now. A
    -- damaged file must stop only fractions, so its error waits until a job needs it and `use` tries it again.
    for _, name in ipairs(MODULES) do
        pcall(use, name)
    end

    -- Slurm renews slurm.jobs at most once for each second, and meanwhile may free the records that it points to.
    -- Only a table that is new in this very call is therefore safe to read.
    local last_jobs, new_jobs
    local function note_jobs()
        new_jobs, last_jobs = last_jobs and last_jobs ~= slurm.jobs and slurm.jobs or nil, slurm.jobs
    end

    local function is_fraction(job)
        return guard.mentions_fraction(job.tres_per_node, job.tres_per_job, job.tres_per_task, job.tres_per_socket,
            guard.carried_beside(job.comment))
    end

    -- Set while a job is submitted that asks for retries, if the site has a rule that must allow its larger sizes.
    local limit

    local function disguise_submission(job, part_list, uid)
        local found = use("site_rules/shown_job").read(job)
        if not found then
            return job
        elseif found.wanted and job.script and use("request/retryable").is_wanted(found.wanted) then
            limit = use("site_rules/growth_limit").follow(job, rules, part_list, uid)
            job = limit.job
        end
        return use("site_rules/shown_job").submission(job, found, rules.knows_shards)
    end

    local function show_submission(job, part_list, uid)
        local ok, shown, finish = pcall(disguise_submission, job, part_list, uid)
        if ok then
            return {shown, part_list, uid}, finish
        end
        local goes_on = guard.run(function() error(shown, 0) end, is_fraction(job), slurm.log_user)
        return goes_on and {job, part_list, uid} or INVALID_GRES
    end

    local submit = chain(rules.submit, show_submission, function(job, part_list)
        local function work()
            if limit then
                limit.note_outcome()
            end
            local allowed = limit and limit.allowed or rules.submit and use("site_rules/growth_limit").allow_none
            return use("submit/new_job")(limit and limit.job or job, part_list, {jobs = new_jobs, allowed = allowed})
        end
        return guard.run(work, is_fraction(job), slurm.log_user, slurm.log_user) and slurm.SUCCESS or INVALID_GRES
    end)

    -- Root's updates pass even while our files are damaged, so that an admin can still repair jobs.
    local function run_update(work, change, job, uid)
        local function tell(form, text)
            slurm.log_user(form, text)
            pcall(function() use("update/refused_updates").note(job.job_id, uid, text) end)
        end
        return guard.run(work, uid ~= 0 and (is_fraction(change) or is_fraction(job)), tell)
    end

    local function show_update(change, job, part_list, uid)
        local shown = job
        local function work()
            shown = use("site_rules/shown_job").existing(job, rules.knows_shards)
        end
        return run_update(work, change, job, uid) and {change, shown, part_list, uid} or slurm.ESLURM_ACCESS_DENIED
    end

    -- The agent and `slurm-fraction why` send their messages as the comment of a test submission, which is then
    -- refused with the reply. Returns whether the job was such a message.
    local function answer_message(job, comment, uid)
        local work
        -- The owner must be an admin too, since slurmctld submits the jobs of a federation's other clusters as root.
        if comment:find("^sf1_ended_") and use("lib/is_admin")(uid) and use("lib/is_admin")(job.user_id or uid) then
            work = function() return use("history/past_runs").learn(comment) end
        elseif comment:find("^sf1_refused_") then
            work = function() return {use("update/refused_updates").reply(comment, uid)} end
        else
            return false
        end
        guard.run(work, false, slurm.log_user, slurm.log_user)
        return true
    end

    -- Runs a step that only fractions need. Returns whether the job may go on.
    local function passes(work)
        return guard.run(work, true, slurm.log_user)
    end

    local plugin = {}

    function plugin.submit(job, part_list, uid)
        note_jobs()
        limit = nil
        local comment = job.comment or ""
        if answer_message(job, comment, uid) then
            return slurm.ERROR
        end
        local is_forwarded = uid == 0 and (job.tres_per_socket or ""):sub(1, LONGEST_FORWARDED):find("sf1/", 1, true)
        if is_forwarded and not passes(function() use("submit/federation")(job, part_list) end) then
            return INVALID_GRES
        end
        local mark = guard.unread_mark(comment)
        if mark and not passes(function() use("submit/piped_script").check(job, mark) end) then
            return INVALID_GRES
        end
        if not is_forwarded then
            guard.run(function() use("submit/truncation").settle(job) end, false, slurm.log_user)
        end
        return submit(job, part_list, uid)
    end

    local modify = chain(rules.modify, show_update, function(change, job, part_list, uid)
        local function work()
            use("update/job_update")(change, job, part_list, uid)
            use("update/refused_updates").forget(job.job_id, uid)
        end
        return run_update(work, change, job, uid) and slurm.SUCCESS or slurm.ESLURM_ACCESS_DENIED
    end)

    function plugin.modify(...)
        note_jobs()
        return modify(...)
    end

    return plugin
end
