-- Remembers answers that follow from the settings and the partitions alone, so that most submissions need not
-- survey the cluster.
local memo = {}

local MOST_KEYS = 256
local era = 0

function memo.forget_all()
    era = era + 1
end

-- Returns recall(key, compute), which calls `compute` only for a key that it does not know. Users choose the
-- keys, so there is a limit to how many are kept.
function memo.new()
    local answers, count, since = {}, 0, era
    return function(key, compute)
        if since ~= era or (count == MOST_KEYS and answers[key] == nil) then
            answers, count, since = {}, 0, era
        end
        if answers[key] == nil then
            answers[key], count = compute(), count + 1
        end
        return answers[key]
    end
end

return memo
