-- Checks a script that sbatch read from a pipe. client/earlier_gres.lua cannot read such a script, so it cannot keep
-- the script's --gres, and leaves a mark in the job's comment instead.
local use = ...
local comment_marks = use("request/comment_marks")
local directives = use("request/directives")
local gres_merging = use("request/gres_merging")
local refuse = use("lib/refusal").raise
local tres = use("lib/tres")

local piped_script = {}

-- slurmctld holds its locks while a mark's values are read, once for each component of the script, so both are limited.
local LONGEST_MARK, MARK_BYTES_IN_ALL = 4096, 16384
local IGNORES_PBS = gres_merging.IGNORES_PBS

local function check_component(values, typed, is_heterogeneous)
    if typed ~= "" then
        values[#values + 1] = typed
    end
    local kept = tres.join(gres_merging.kept_items(values), "bare")
    -- One GPU of any model is what a fraction has anyway.
    if kept == "" or kept == "gpu" or kept == "gpu:1" then
        return
    end
    refuse("a later --gres would replace the script's %s, which sbatch cannot keep for a script from a pipe; give the "
        .. "script as a file" .. (is_heterogeneous and "" or ", or write --gres=%s"), kept, gres_merging.merge(values))
end

-- sbatch has given the size to every component from `first` on. Refuses the job if one of them should have gone
-- without, since it asks for no GPU while another does.
local function check_shared_size(components, first)
    local has_any, has_all = false, true
    for index, values in ipairs(components) do
        local asks = gres_merging.asks_for_gpu(values)
        has_any, has_all = has_any or asks, has_all and (asks or index < first)
    end
    if has_any and not has_all then
        refuse("sbatch cannot tell which components of a script from a pipe ask for a GPU; give the script as a file")
    end
end

-- Refuses a job whose script has lost GRES, and takes the mark at `position` out of its comment. The site's cli_filter
-- rule has judged the job without those GRES, so it is too late to add them.
function piped_script.check(job, position)
    local _, _, text = comment_marks.take(job.comment:sub(position, position + LONGEST_MARK))
    job.comment = job.comment:sub(1, math.max(0, position - 2))
    if not (text and job.script) then
        return
    end
    local ignores_pbs = text:sub(1, #IGNORES_PBS) == IGNORES_PBS
    local typed, components = {}, directives.gres(job.script, ignores_pbs)
    for value in (text:sub(ignores_pbs and #IGNORES_PBS + 1 or 1) .. " "):gmatch("([^ ]*) ") do
        typed[#typed + 1] = value
    end
    if #components > #typed and gres_merging.is_addition(typed[#typed]) then
        check_shared_size(components, #typed)
    end
    local bytes = 0
    for index, values in ipairs(components) do
        local value = typed[math.min(index, #typed)]
        bytes = bytes + #value
        if #values > 0 and bytes <= MARK_BYTES_IN_ALL then
            check_component(values, value, #components > 1 or #typed > 1)
        end
    end
end

return piped_script
