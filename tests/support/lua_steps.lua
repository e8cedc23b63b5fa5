-- Counts the work that Lua code does, so that a test need not read a clock.
--
-- A count hook sees the interpreter's instructions, but nothing inside the string library. So each search by pattern
-- is also walked here, by the same backtracking as in Lua's lstrlib.c, and must end where the library's own ends.
local steps = {}

local real = {}
for name, call in pairs(string) do
    real[name] = call
end
local find, sub, byte = real.find, real.sub, real.byte

local HOOK_PERIOD = 50
local count, limit, is_on = 0, 0, false

local function charge(amount)
    count = count + amount
    if count > limit then
        -- The code may catch this error, and must then get no further.
        is_on = true
        error("too many steps", 0)
    end
end

local function class_end(pattern, at)
    local char = sub(pattern, at, at)
    if char ~= "[" then
        return char == "%" and at + 1 or at
    end
    at = at + (sub(pattern, at + 1, at + 1) == "^" and 2 or 1)
    repeat
        at = at + (sub(pattern, at, at) == "%" and 2 or 1)
    until sub(pattern, at, at) == "]"
    return at
end

local function members(class)
    local set = {}
    for code = 0, 255 do
        set[code] = find(real.char(code), "^" .. class .. "()") ~= nil
    end
    return set
end

local function compile(pattern)
    local items, at = {is_anchored = sub(pattern, 1, 1) == "^"}, sub(pattern, 1, 1) == "^" and 2 or 1
    while at <= #pattern do
        local char, pair, last = sub(pattern, at, at), sub(pattern, at, at + 1), at
        if char == "$" and at == #pattern then
            items[#items + 1] = {is_end = true}
        elseif pair == "%f" then
            last = class_end(pattern, at + 2)
            items[#items + 1] = {frontier = members(sub(pattern, at + 2, last))}
        elseif pair == "%b" then
            last = at + 3
            items[#items + 1] = {balanced = "^" .. sub(pattern, at, last), opening = byte(pattern, at + 2)}
        elseif char ~= "(" and char ~= ")" then
            last = class_end(pattern, at)
            local set, times = members(sub(pattern, at, last)), real.match(pattern, "^[*+?-]", last + 1)
            items[#items + 1], last = {set = set, times = times}, last + (times and 1 or 0)
        end
        at = last + 1
    end
    return items
end

-- The position after a match of the items from `index` on, or nil.
local function walk(text, at, items, index)
    charge(1)
    local item = items[index]
    if not item then
        return at
    elseif item.is_end then
        return at > #text and at or nil
    elseif item.frontier then
        local is_edge = not item.frontier[at > 1 and byte(text, at - 1) or 0] and item.frontier[byte(text, at) or 0]
        return is_edge and walk(text, at, items, index + 1) or nil
    elseif item.balanced then
        local _, last = find(text, item.balanced, at)
        charge(byte(text, at) == item.opening and (last or #text) - at or 0)
        return last and walk(text, last + 1, items, index + 1)
    end
    local times, last = item.times, at
    if times == "-" then
        local after = walk(text, last, items, index + 1)
        while not after and item.set[byte(text, last)] do
            last = last + 1
            after = walk(text, last, items, index + 1)
        end
        return after
    end
    local most = (times == "*" or times == "+") and #text or 1
    while last - at < most and item.set[byte(text, last)] do
        last = last + 1
    end
    charge(last - at)
    for from = last, at + ((times == "*" or times == "?") and 0 or 1), -1 do
        local after = walk(text, from, items, index + 1)
        if after then
            return after
        end
    end
end

-- What compiling the patterns allocates is not the measured code's, and depends on what was measured before.
local compiled, compiled_kib = {}, 0

local function search(text, pattern, start)
    if not compiled[pattern] then
        local before = collectgarbage("count")
        compiled[pattern] = compile(pattern)
        compiled_kib = compiled_kib + collectgarbage("count") - before
    end
    local items, first, after = compiled[pattern], nil, nil
    for at = start, items.is_anchored and start or #text + 1 do
        after = walk(text, at, items, 1)
        if after then
            first = at
            break
        end
    end
    local real_first, real_last = find(text, pattern, start)
    if real_first ~= first or real_last ~= (after and after - 1) then
        io.stderr:write("the walk differs from Lua's own for ", pattern, "\n")
        os.exit(1)
    end
    return first, after
end

local COSTS = {}

function COSTS.match(text, pattern, start)
    search(text, pattern, math.min(start or 1, #text + 1))
end

function COSTS.find(text, pattern, start, is_plain)
    if is_plain then
        return charge((select(2, find(text, pattern, start, true)) or #text) - (start or 1) + 1)
    end
    COSTS.match(text, pattern, start)
end

function COSTS.gsub(text, pattern)
    local at = 1
    repeat
        local first, after = search(text, pattern, at)
        at = first and not compiled[pattern].is_anchored and math.max(after, first + 1)
    until not at or at > #text + 1
end

COSTS.gmatch = COSTS.gsub

function COSTS.lower(text)
    charge(#text)
end

COSTS.upper, COSTS.reverse = COSTS.lower, COSTS.lower

local function hook()
    if is_on then
        charge(HOOK_PERIOD)
    end
end

for name, cost in pairs(COSTS) do
    string[name] = function(...)
        if is_on then
            is_on = false
            debug.sethook()
            -- Setting the hook again starts its period anew.
            charge(HOOK_PERIOD / 2)
            cost(...)
            debug.sethook(hook, "", HOOK_PERIOD)
            is_on = true
        end
        return real[name](...)
    end
end

-- Returns the steps that `work` takes, or more than `most` if it was stopped there; the bytes that it allocates; and
-- the bytes that were in use before it, garbage included.
function steps.of(work, most)
    collectgarbage("stop")
    local before = collectgarbage("count")
    count, limit, is_on, compiled_kib = 0, most, true, 0
    local ok, problem = coroutine.resume(coroutine.create(function()
        debug.sethook(hook, "", HOOK_PERIOD)
        work()
    end))
    is_on = false
    local bytes = (collectgarbage("count") - before - compiled_kib) * 1024
    collectgarbage("restart")
    assert(ok or count > limit, problem)
    return count, bytes, before * 1024
end

return steps
