-- A user's mistake, as opposed to a bug: raised as a table, so that the entry points can tell them apart.
local refusal = {}

local LONGEST_QUOTE = 120

local function quotable(value)
    if type(value) == "number" then
        return string.format("%.0f", value)
    end
    local text = value:sub(1, LONGEST_QUOTE + 1):gsub("%c", "?")
    return #text > LONGEST_QUOTE and text:sub(1, LONGEST_QUOTE) .. "..." or text
end

-- Fill each %s of `template`. The values may be anything that a user typed.
function refusal.message(template, ...)
    local values = {...}
    for index, value in ipairs(values) do
        values[index] = quotable(value)
    end
    local index = 0
    return (template:gsub("%%s", function()
        index = index + 1
        return values[index]
    end))
end

function refusal.raise(template, ...)
    error({refusal = refusal.message(template, ...)}, 0)
end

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

-- The keys of `set`, in order.
function refusal.names(set)
    local names = {}
    for name in pairs(set) do
        names[#names + 1] = name
    end
    table.sort(names)
    return names
end

-- The key of `set` that is nearest to `word`, or nil when none is near.
function refusal.nearest(word, set)
    local nearest, least = nil, math.max(2, math.floor(#word / 2) + 1)
    word = word:sub(1, LONGEST_QUOTE):lower()
    for _, name in ipairs(refusal.names(set)) do
        -- It takes at least as many edits as the lengths differ by.
        local edits = math.abs(#word - #name) <= #name / 2 and distance(word, name) or math.huge
        if edits < least and edits <= #name / 2 then
            nearest, least = name, edits
        end
    end
    return nearest
end

-- The nearest key as a question, or else all the keys.
function refusal.suggest(word, set)
    local nearest = refusal.nearest(word, set)
    return nearest and "did you mean '" .. nearest .. "'?" or "choose from " .. table.concat(refusal.names(set), ", ")
end

return refusal
