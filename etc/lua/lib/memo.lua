-- Caches answers that depend only on the settings and the partitions, so that most submissions need not look at every
-- kind of node.
local memo = {}

-- Users choose the keys, so each cache has a limit. An answer may hold a cache of its own, so all caches together have
-- one too.
local MOST_KEYS, MOST_ANSWERS = 256, 4096
local generation, kept = 0, 0

function memo.forget_all()
    generation, kept = generation + 1, 0
end

-- Returns a new cache, as a function recall(key, compute) that calls `compute` only for a key that it does not know.
-- For a large answer, `compute` may also return how many further answers it counts as.
function memo.new()
    local answers, count, since = {}, 0, generation
    return function(key, compute)
        if since ~= generation or (count == MOST_KEYS and answers[key] == nil) then
            answers, count, since = {}, 0, generation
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
