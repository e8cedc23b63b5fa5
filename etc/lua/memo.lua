-- Remembers answers that follow from the settings alone, so that most submissions need not survey the cluster.
local MOST_KEYS = 256

-- Returns recall(key, compute), which calls `compute` only for a key that it does not know. Users choose the
-- keys, so there is a limit to how many are kept.
return function()
    local answers, count = {}, 0
    return function(key, compute)
        if answers[key] == nil then
            local answer = compute()
            if count == MOST_KEYS then
                answers, count = {}, 0
            end
            answers[key], count = answer, count + 1
        end
        return answers[key]
    end
end
