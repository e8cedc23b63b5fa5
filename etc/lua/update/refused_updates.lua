-- Before Slurm 23.02, scontrol does not show why job_submit refused an update, and a refusal cannot write to the job.
-- The latest reasons are therefore kept here, and `slurm-fraction why` asks for one in a test submission.
local refused_updates = {}

local MOST_KEPT, KEPT_SECONDS = 256, 3600
-- The keys lie in a ring, so that the oldest reason makes room for the newest.
local reasons, ring, position = {}, {}, 0

local function key_of(job_id, uid)
    return string.format("%.0f %.0f", job_id, uid)
end

function refused_updates.note(job_id, uid, text)
    local key = key_of(job_id, uid)
    if reasons[key] == nil then
        position = position % MOST_KEPT + 1
        reasons[ring[position] or key], ring[position] = nil, key
    end
    reasons[key] = {time = os.time(), text = text}
end

function refused_updates.forget(job_id, uid)
    local key = key_of(job_id, uid)
    reasons[key] = reasons[key] and false
end

-- The reply to a comment such as "sf1_refused_12". Users learn only of their own updates.
function refused_updates.reply(comment, uid)
    local job_id = tonumber(comment:sub(1, 32):match("^sf1_refused_(%d+)") or "")
    local reason = job_id and reasons[key_of(job_id, uid)]
    if reason and os.time() - reason.time <= KEPT_SECONDS then
        return string.format("refused at %.0f: %s", reason.time, reason.text)
    end
    return "no update was refused"
end

return refused_updates
