-- Whether a job asks to be retried at a larger size, and whether Slurm would allow that.
local use = ...
local job_fields = use("lib/job_fields")
local settings = use("settings")

local retryable = {}

function retryable.is_wanted(wanted)
    if wanted.retries then
        return wanted.retries > 0
    end
    return wanted.size.auto == true
end

-- Why Slurm would not let this job be requeued and resized, or nil.
function retryable.obstacle(job, wanted)
    if not job.script then
        return "only a batch job can run again"
    elseif job.cron_job then
        return "Slurm lets nobody resize a scrontab job"
    elseif job_fields.is_component(job) then
        return "a heterogeneous job is not retried"
    elseif job.requeue == 0 then
        return "--no-requeue forbids a second run"
    elseif not (job_fields.given16(job.requeue) or settings.requeues or wanted.retries) then
        return "this cluster requeues a job only with --requeue"
    end
end

function retryable.is_possible(job, wanted)
    return retryable.is_wanted(wanted) and not retryable.obstacle(job, wanted)
end

return retryable
