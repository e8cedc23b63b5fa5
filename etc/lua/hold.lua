-- With the planner, a fraction waits behind a far begin time until the planner has chosen its GPUs. Unlike
-- a hold, that leaves its priority, its dependencies and any real hold in force.
local hold = {}

local HOLD_SECONDS = 315360000

function hold.apply(job)
    job.begin_time = math.max(job.begin_time or 0, os.time()) + HOLD_SECONDS
end

function hold.lift(job)
    if (job.begin_time or 0) > os.time() + HOLD_SECONDS / 2 then
        job.begin_time = job.begin_time - HOLD_SECONDS
    end
end

-- Slurm passes one change through the plugin for each task of an array, so it may be held already.
function hold.keep(change)
    if change.begin_time < os.time() + HOLD_SECONDS / 2 then
        hold.apply(change)
    end
end

return hold
