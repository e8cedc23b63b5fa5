-- Marks such as "slurm-fraction(srun=gpu_mem:2G)" at the end of a job's comment, by which cli_filter tells job_submit
-- what the job's own fields cannot hold. A user can write a mark too, so job_submit checks its text like any other
-- request. The keys are:
--   srun      the request of an srun, whose job and step share one --gres although only the job passes job_submit
--   gres      a request that the client's own check of --gres would refuse
--   beside    a fraction that goes with options for whole GPUs, such as --gpus
--   model     a GPU model that was taken out of srun's options
--   unread    the values of --gres for a script from a pipe (see submit/piped_script.lua)
--   truncate  no text; the output files are to start empty (see submit/truncation.lua)
local use = ...
local tres = use("lib/tres")

local comment_marks = {}

local PATTERN = " ?slurm%-fraction%((%a+)=([^()]*)%)"
-- How much of a comment's end is searched. Slurm refuses a comment of more than 1024 characters, but only after
-- job_submit, and this leaves room for any request as well.
local LAST_BYTES = 8192

-- Returns the comment as the user wrote it, and the key and text that it carried.
function comment_marks.take(comment)
    if not comment then
        return nil
    end
    local ending = comment:sub(-LAST_BYTES)
    local key, text = ending:match(PATTERN)
    if not key then
        return comment
    end
    text = text:gsub("%%(%x%x)", function(code) return string.char(tonumber(code, 16)) end)
    return comment:sub(1, #comment - #ending) .. ending:gsub(PATTERN, ""), key, text
end

function comment_marks.put(comment, key, text)
    text = text:gsub("[^%w_:.,/-]", function(char) return string.format("%%%02x", char:byte()) end)
    return ((comment or "") == "" and "" or comment .. " ") .. "slurm-fraction(" .. key .. "=" .. text .. ")"
end

-- The job's GRES per node with the request from a mark put back: beside the job's GPUs, or in place of the "shard:1"
-- that stood in for it.
function comment_marks.per_node(list, key, carried)
    if key == "beside" and tres.has_fraction(carried) then
        return (list or "") == "" and carried or list .. "," .. carried
    elseif not ((key == "gres" or key == "srun") and tres.has_fraction(carried)) then
        return list
    end
    local items = tres.split(list)
    for index, item in ipairs(items) do
        if item.bare == "shard:1" then
            items[index] = {text = carried}
            return tres.join(items)
        end
    end
    return list
end

return comment_marks
