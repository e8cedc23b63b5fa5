-- Finds the known name that a user most likely meant.
local spelling = {}

-- No known name is nearly this long, so the rest of a word is not compared.
local LONGEST_WORD = 120

-- The Levenshtein distance.
local function distance(a, b)
    local previous = {}
    for j = 0, #b do
        previous[j] = j
    end
    for i = 1, #a do
        local row = {[0] = i}
        for j = 1, #b do
            local swap = previous[j - 1] + (a:byte(i) == b:byte(j) and 0 or 1)
            row[j] = math.min(swap, previous[j] + 1, row[j - 1] + 1)
        end
        previous = row
    end
    return previous[#b]
end

function spelling.sorted_keys(set)
    local names = {}
    for name in pairs(set) do
        names[#names + 1] = name
    end
    table.sort(names)
    return names
end

-- The key of `set` that is nearest to `word`, or nil when none is near.
function spelling.nearest(word, set)
    local nearest, least = nil, math.max(2, math.floor(#word / 2) + 1)
    word = word:sub(1, LONGEST_WORD):lower()
    for _, name in ipairs(spelling.sorted_keys(set)) do
        -- It takes at least as many edits as the lengths differ by.
        local edits = math.abs(#word - #name) <= #name / 2 and distance(word, name) or math.huge
        if edits < least and edits <= #name / 2 then
            nearest, least = name, edits
        end
    end
    return nearest
end

-- A question that offers the nearest key, or a list of all the keys if none is near.
function spelling.suggest(word, set)
    local nearest = spelling.nearest(word, set)
    if nearest then
        return "did you mean '" .. nearest .. "'?"
    end
    return "choose from " .. table.concat(spelling.sorted_keys(set), ", ")
end

return spelling
