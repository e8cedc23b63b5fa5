-- Tells the TaskProlog whether to empty a job's output files before its first run. client/kept_output.lua has made such
-- a job append to them, so that a retry keeps the earlier output, and has left a mark in the job's comment.
local truncation = {}

local TRUNCATE_MARK, TRUNCATE = "slurm-fraction(truncate=)", "SLURM_FRACTION_TRUNCATE"
-- Slurm itself refuses a far shorter file name.
local MOST_BYTES = 8192

-- Whether an earlier job may have left a file of this name. Slurm's default name has the job's id, and so is new.
local function may_exist(name)
    name = name and name ~= "/dev/null" and name:sub(-MOST_BYTES)
    -- A backslash in the name turns off all of Slurm's patterns, such as %j.
    return name and (name:find("\\", 1, true) or not name:find("%%%d?%d?[jJA]"))
end

-- Turns the mark into the job's variable. A job without the mark may have inherited the variable, which is emptied,
-- since job_submit cannot unset one.
function truncation.settle(job)
    local comment = job.comment
    local is_marked = comment and comment:sub(-#TRUNCATE_MARK) == TRUNCATE_MARK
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

return truncation
