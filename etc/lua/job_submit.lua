-- The job_submit plugin. Slurm's own job_submit.lua calls
--   local fraction = dofile(DIR .. "/job_submit.lua")(DIR)
-- and then fraction.submit(...) and fraction.modify(...), with the arguments that Slurm gave it.

-- Slurm 22.05 has no name in Lua for this code.
local INVALID_GRES_ON_22_05 = 2072

return function(directory)
    local use = dofile(directory .. "/modules.lua")(directory)
    local guard = use("guard")

    local function is_fraction(job)
        return guard.mentions_fraction(job.tres_per_node, job.tres_per_job, job.tres_per_task, job.tres_per_socket)
    end

    local plugin = {}

    function plugin.submit(job, part_list)
        local function work()
            return use("submit")(job, part_list)
        end
        if guard.run(work, is_fraction(job), slurm.log_user, slurm.log_user) then
            return slurm.SUCCESS
        end
        return slurm.ESLURM_INVALID_GRES or INVALID_GRES_ON_22_05
    end

    function plugin.modify(change, job, part_list, uid)
        local function work()
            use("update")(change, job, part_list, uid)
        end
        -- Root must be able to mend jobs while our files are broken.
        local is_guarded = uid ~= 0 and (is_fraction(change) or is_fraction(job))
        return guard.run(work, is_guarded, slurm.log_user) and slurm.SUCCESS or slurm.ESLURM_ACCESS_DENIED
    end

    return plugin
end
