-- With the planner, a fraction gets a begin time ten years ahead until the planner has chosen its GPUs. Unlike a hold
-- in Slurm, that leaves the job's priority, its dependencies and any real hold in force.
local planner_hold = {}

local HOLD_SECONDS = 315360000

function planner_hold.apply(job)
    job.begin_time = math.max(job.begin_time or 0, os.time()) + HOLD_SECONDS
end

function planner_hold.lift(job)
    if (job.begin_time or 0) > os.time() + HOLD_SECONDS / 2 then
        job.begin_time = job.begin_time - HOLD_SECONDS
    end
end

-- Holds a job again whose begin time is being changed. Slurm passes one change through the plugin for each task of an
-- array, so the new time may be a held one already.
function planner_hold.keep(change)
    if change.begin_time < os.time() + HOLD_SECONDS / 2 then
        planner_hold.apply(change)
    end
end

return planner_hold
