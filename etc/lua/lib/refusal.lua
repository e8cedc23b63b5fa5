-- Messages to the user. A refusal is raised as a table, so that guard.lua can tell a user's mistake from a bug.
local refusal = {}

-- The remedy for most refused updates of a job.
refusal.RESUBMIT = "cancel it and submit it again"

local LONGEST_QUOTE = 120

local function quotable(value)
    if type(value) == "number" then
        return string.format("%.0f", value)
    end
    local text = value:sub(1, LONGEST_QUOTE + 1):gsub("%c", "?")
    return #text > LONGEST_QUOTE and text:sub(1, LONGEST_QUOTE) .. "..." or text
end

-- Fills each %s of `template`. The values may be anything that a user typed, so they are shortened and lose their
-- control characters.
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

return refusal
