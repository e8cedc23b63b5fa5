-- srun uses one set of options for its job and its step, and only the job passes through job_submit. So
-- cli_filter gives both a plain request, and the real one travels at the end of the job's comment. What
-- arrives is the user's word like any other, and is parsed as such.
local use = ...
local tres = use("tres")

local carrier = {}

local PATTERN = " ?slurm%-fraction%((%a+)=([^()]*)%)"
-- Slurm refuses a comment of more than 1024 characters, but only after job_submit. This many hold any request too.
local LAST_BYTES = 8192

-- Returns the comment as the user wrote it, and the key and text that it carried.
function carrier.take(comment)
    local ending = (comment or ""):sub(-LAST_BYTES)
    local key, text = ending:match(PATTERN)
    if not key then
        return comment
    end
    text = text:gsub("%%(%x%x)", function(code) return string.char(tonumber(code, 16)) end)
    return comment:sub(1, #comment - #ending) .. ending:gsub(PATTERN, ""), key, text
end

function carrier.put(comment, key, text)
    text = text:gsub("[^%w_:.,/-]", function(char) return string.format("%%%02x", char:byte()) end)
    return ((comment or "") == "" and "" or comment .. " ") .. "slurm-fraction(" .. key .. "=" .. text .. ")"
end

-- The job's GRES per node, with the request that the client carried: beside its GPUs, or in place of a stand-in.
function carrier.per_node(list, key, carried)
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

return carrier
