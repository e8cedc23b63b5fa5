-- Prepares a new job for retries: works out how large it may become, lets Slurm requeue it, and adds the EXIT trap.
local use = ...
local drivers = use("request/drivers")
local exit_trap = use("submit/exit_trap")
local growth = use("place/growth")
local job_fields = use("lib/job_fields")
local refusal = use("lib/refusal")
local retryable = use("request/retryable")
local settings = use("settings")
local sizes = use("request/sizes")

local retry_setup = {}

local LOGGING_DRIVER = drivers.FIRST_WITH.log

-- What follows the size in the note of gpu_mem:auto. `steps` has the sizes of the retries.
local function automatic_note(fraction, steps)
    local last = steps[math.min(fraction.retries, #steps)]
    if not last then
        return ""
    end
    if fraction.may_lack_log then
        return refusal.message("; on a node with a driver before %s, it is not retried if it is refused memory",
            LOGGING_DRIVER)
    end
    return refusal.message("; if it fails for want of GPU memory, it is retried at twice the size, up to %s",
        sizes.format_shards(last))
end

local function no_effect_note(job, fraction)
    if (fraction.retries or 0) > 0 then
        return refusal.message("%s has no effect, since %s", fraction.said.retries, retryable.obstacle(job, fraction))
    end
end

local function explicit_note(fraction)
    if fraction.most == fraction.shards then
        return refusal.message("%s has no effect, since this job cannot get more than %s", fraction.said.retries,
            sizes.format_shards(fraction.most))
    elseif fraction.may_lack_log then
        return refusal.message("%s: on a node with a driver before %s, this job is retried only if the watchdog "
            .. "stops it, and not if it is refused memory", fraction.said.retries, LOGGING_DRIVER)
    end
end

-- Slurm counts a task that is retried from the epilog as failed in its array's exit code.
local function array_note(job)
    if job.array_inx and not exit_trap.serves(job.script) then
        return "if a task of this array is retried, afterok on the whole array is never met, since this script cannot "
            .. "tell of its failure in time; the manual's page on retries has the remedy"
    end
end

-- Sets a placed fraction's `retries`, its largest size `most` and its largest ceiling `most_limit`, and prepares the
-- job. Returns two notes for the user, either of which may be nil. The optional `allowed(shards, most)` returns the
-- largest size up to `most` that the site's rule allows.
function retry_setup.apply(job, fraction, scope, nodes, allowed)
    if not fraction.may_retry then
        return no_effect_note(job, fraction)
    end
    local largest = growth.largest(job, fraction, scope, nodes)
    fraction.most = allowed and allowed(fraction.shards, largest) or largest
    fraction.most_limit = fraction.limit > fraction.shards and largest or nil
    if not (settings.requeues or job_fields.given16(job.requeue)) then
        job.requeue = 1
    end
    local script = exit_trap.add(job.script)
    if script then
        job.script = script
    end
    local steps = growth.doublings(fraction.shards, fraction.most)
    fraction.retries = fraction.retries or #steps
    fraction.size_note = fraction.size_note and fraction.size_note .. automatic_note(fraction, steps)
    return fraction.said.retries and explicit_note(fraction), #steps > 0 and array_note(job) or nil
end

return retry_setup
