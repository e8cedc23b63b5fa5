-- Remembers answers that follow from the settings and the partitions alone, so that most submissions need not
-- survey the cluster.
local memo = {}

-- Users choose the keys, so there is a limit for each memo. An answer may hold a memo, so there is one for all too.
local MOST_KEYS, MOST_ANSWERS = 256, 4096
local era, kept = 0, 0

function memo.forget_all()
    era, kept = era + 1, 0
end

-- Returns recall(key, compute), which calls `compute` only for a key that it does not know. For a large answer,
-- `compute` also returns how many more it counts as.
function memo.new()
    local answers, count, since = {}, 0, era
    return function(key, compute)
        if since ~= era or (count == MOST_KEYS and answers[key] == nil) then
            answers, count, since = {}, 0, era
        end
        if answers[key] == nil then
            local answer, extra = compute()
            answers[key], count, kept = answer, count + 1, kept + 1 + (extra or 0)
            if kept > MOST_ANSWERS then
                memo.forget_all()
            end
        end
        return answers[key]
    end
end

return memo
