-- Runs a plugin's work so that a refusal reaches the user, and so that a bug or a damaged file of ours stops only
-- fractions. This file loads no other, since it must survive their damage.
local guard = {}

local PREFIX = "slurm-fraction: "
local FRACTION_NAMES = {"shard", "gpu_mem", "gpu_frac", "gpu_sm", "gpu_weight", "gpu_idle", "gpu_retry", "vram", "mode"}
-- How much of a list or comment is searched. Slurm itself refuses a far shorter one.
local MOST_BYTES = 8192

-- Whether one of these GRES lists, any of which may be nil, names a fraction.
function guard.mentions_fraction(...)
    for index = 1, select("#", ...) do
        local text = select(index, ...)
        if text then
            text = #text > MOST_BYTES and text:sub(1, MOST_BYTES) or text
            for _, name in ipairs(FRACTION_NAMES) do
                if text:find(name, 1, true) and text:find("%f[%w_]" .. name .. "%f[%A]") then
                    return true
                end
            end
        end
    end
    return false
end

-- The part of a comment in which a client may have put a fraction beside the job's GPUs, or nil.
function guard.carried_beside(comment)
    return comment and comment:sub(-MOST_BYTES):match("slurm%-fraction%(beside=.*")
end

-- The position of the mark by which sbatch asks for its script to be checked (see submit/piped_script.lua), or nil.
function guard.unread_mark(comment)
    return (comment:find("slurm-fraction(unread=", math.max(1, #comment - MOST_BYTES), true))
end

-- Returns whether the job may go on. `work` returns a list of notes, or nothing. The Slurm functions `tell` and `note`
-- show the user a refusal and a note.
function guard.run(work, is_fraction, tell, note)
    local ok, result = pcall(work)
    if ok then
        for index = 1, result and #result or 0 do
            note("%s", PREFIX .. result[index])
        end
        return true
    end
    if type(result) == "table" and result.refusal then
        tell("%s", PREFIX .. result.refusal)
        return false
    end
    slurm.log_error("%s", PREFIX .. "internal error: " .. tostring(result))
    if is_fraction then
        -- After a Lua error Slurm would accept the job as it is, in no pool and with no stored request.
        tell("%s", PREFIX .. "fractions are out of order (" .. tostring(result)
            .. "); ask your administrator to run `slurm-fraction check`")
    end
    return not is_fraction
end

return guard
