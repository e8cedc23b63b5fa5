-- The job_submit plugin. Slurm's own job_submit.lua calls
--   local fraction = dofile(DIR .. "/job_submit.lua")(DIR, rules)
-- and then fraction.submit(...) and fraction.modify(...), with the arguments that Slurm gave it. `rules` may have the
-- site's own `submit` and `modify`, and `knows_shards` if they speak of shards.

-- Slurm 22.05 has no name in Lua for this code.
local INVALID_GRES_ON_22_05 = 2072
-- No job that Slurm has accepted has a longer TresPerSocket.
local LONGEST_FORWARDED = 1024

return function(directory, rules)
    local use = dofile(directory .. "/modules.lua")(directory)
    local chain, guard = dofile(directory .. "/chain.lua"), use("guard")
    local INVALID_GRES = slurm.ESLURM_INVALID_GRES or INVALID_GRES_ON_22_05
    rules = rules or {}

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

    -- For the submission in hand, if the site's rule must be asked how far it may grow.
    local trial

    local function view_submission(job, part_list, uid)
        return use("view").submission(job, rules.knows_shards, nil, function()
            trial = use("rule_trial").follow(job, rules, part_list, uid)
            return trial.job
        end)
    end

    -- A fraction that the rule itself has given retries is not shown to it again.
    local function no_growth(shards)
        return shards
    end

    local function show_submission(job, part_list, uid)
        local ok, shown, finish = pcall(view_submission, job, part_list, uid)
        if ok then
            return {shown, part_list, uid}, finish
        end
        local goes_on = guard.run(function() error(shown, 0) end, is_fraction(job), slurm.log_user)
        return goes_on and {job, part_list, uid} or INVALID_GRES
    end

    local submit = chain(rules.submit, show_submission, function(job, part_list)
        local function work()
            if trial then
                trial.note_outcome()
            end
            local allowed = trial and trial.allowed or rules.submit and no_growth
            return use("submit")(trial and trial.job or job, part_list, {jobs = new_jobs, allowed = allowed})
        end
        return guard.run(work, is_fraction(job), slurm.log_user, slurm.log_user) and slurm.SUCCESS or INVALID_GRES
    end)

    -- Root must be able to mend jobs while our files are broken.
    local function run_update(work, change, job, uid)
        local function tell(form, text)
            slurm.log_user(form, text)
            pcall(function() use("refused_updates").note(job.job_id, uid, text) end)
        end
        return guard.run(work, uid ~= 0 and (is_fraction(change) or is_fraction(job)), tell)
    end

    local function show_update(change, job, part_list, uid)
        local shown = job
        local function work()
            shown = use("view").record(job, rules.knows_shards)
        end
        return run_update(work, change, job, uid) and {change, shown, part_list, uid} or slurm.ESLURM_ACCESS_DENIED
    end

    local plugin = {}

    function plugin.submit(job, part_list, uid)
        note_jobs()
        trial = nil
        -- Slurm shows us no update of a job that has ended, so a node's agent tells of one by a trial submission.
        -- The owner counts too, since slurmctld submits the jobs of a federation's other clusters as root.
        local comment = job.comment or ""
        if comment:find("^sf1_ended_") and use("is_admin")(uid) and use("is_admin")(job.user_id or uid) then
            guard.run(function() return use("history").learn(comment) end, false, slurm.log_user, slurm.log_user)
            return slurm.ERROR
        elseif comment:find("^sf1_refused_") then
            guard.run(function() return {use("refused_updates").reply(comment, uid)} end, false, slurm.log_user,
                slurm.log_user)
            return slurm.ERROR
        end
        local function work()
            use("sibling")(job, part_list)
        end
        local is_forwarded = uid == 0 and (job.tres_per_socket or ""):sub(1, LONGEST_FORWARDED):find("sf1/", 1, true)
        if is_forwarded and not guard.run(work, true, slurm.log_user) then
            return INVALID_GRES
        end
        local mark = guard.unread_mark(comment)
        if mark and not guard.run(function() use("earlier_gres").check(job, mark) end, true, slurm.log_user) then
            return INVALID_GRES
        end
        if not is_forwarded then
            guard.settle_truncation(job)
        end
        return submit(job, part_list, uid)
    end

    local modify = chain(rules.modify, show_update, function(change, job, part_list, uid)
        local function work()
            use("update")(change, job, part_list, uid)
            use("refused_updates").forget(job.job_id, uid)
        end
        return run_update(work, change, job, uid) and slurm.SUCCESS or slurm.ESLURM_ACCESS_DENIED
    end)

    function plugin.modify(...)
        note_jobs()
        return modify(...)
    end

    return plugin
end
