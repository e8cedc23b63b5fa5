-- Runs a plugin's work so that a refusal reaches the user, and a fault of ours stops fractions only.
-- It needs no other file, since a damaged file is one of the faults that it must survive.
local guard = {}

local PREFIX = "slurm-fraction: "
local FRACTION_NAMES = {"shard", "gpu_mem", "gpu_frac", "gpu_sm", "gpu_weight", "gpu_idle", "gpu_retry", "vram", "mode"}
-- Slurm itself refuses a far shorter list or comment.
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

-- Where in a comment a client has asked for its script to be checked (see earlier_gres.lua), or nil.
function guard.unread_mark(comment)
    return (comment:find("slurm-fraction(unread=", math.max(1, #comment - MOST_BYTES), true))
end

local TRUNCATE_MARK, TRUNCATE = "slurm-fraction(truncate=)", "SLURM_FRACTION_TRUNCATE"

-- Whether an earlier job may have left a file of this name. Slurm's default has the job's id.
local function may_exist(name)
    name = name and name ~= "/dev/null" and name:sub(-MOST_BYTES)
    -- A backslash turns all patterns off.
    return name and (name:find("\\", 1, true) or not name:find("%%%d?%d?[jJA]"))
end

-- Turns a client's mark (see kept_output.lua) into the job's variable. A job without the mark may have inherited the
-- variable, which can only be emptied.
function guard.settle_truncation(job)
    local comment = job.comment or ""
    local is_marked = comment:sub(-#TRUNCATE_MARK) == TRUNCATE_MARK
    if is_marked then
        job.comment = comment:sub(1, math.max(0, #comment - #TRUNCATE_MARK - 1))
    end
    -- Slurm logs an error for each look at the environment of a job that has none.
    local environment = job.script and job.environment
    if environment and (is_marked or environment[TRUNCATE]) then
        local has_old_files = may_exist(job.std_out) or may_exist(job.std_err)
        environment[TRUNCATE] = is_marked and (has_old_files and "1" or "0") or ""
    end
end

-- `work` returns a list of notes for the user, or nothing. The result is whether the job may go on.
function guard.run(work, is_fraction, tell, note)
    local ok, result = pcall(work)
    if ok then
        for _, text in ipairs(result or {}) do
            note("%s", PREFIX .. text)
        end
        return true
    end
    if type(result) == "table" and result.refusal then
        tell("%s", PREFIX .. result.refusal)
        return false
    end
    slurm.log_error("%s", PREFIX .. "internal error: " .. tostring(result))
    if is_fraction then
        -- Slurm would let the job through, with no pool and no request record.
        tell("%s", PREFIX .. "fractions are out of order (" .. tostring(result)
            .. "); ask your administrator to run `slurm-fraction check`")
    end
    return not is_fraction
end

return guard
