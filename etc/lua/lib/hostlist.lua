-- Slurm's lists of nodes, such as "n[01-04,7],gpu2". Slurm does not limit their length.
local hostlist = {}

local LONGEST_NAME, LONGEST_RANGE, MOST_BRACKETS = 100, 21, 8
-- A list that takes more bytes than this for each name that it may have is not read.
local BYTES_PER_NAME = 128
-- Lua 5.1 hashes only some bytes of a string that is this long, so a user can choose names that all collide.
local PARTLY_HASHED, MOST_UNKNOWN = 32, 64

-- The numbers in a text such as "01-04,7", or nil if it is malformed or has more than `most`.
local function numbers_in(ranges, most)
    local numbers = {}
    for range in ranges:gmatch("[^,]+") do
        local first, last = range:match("^(%d+)%-(%d+)$")
        first = first or range:match("^%d+$")
        if not first or #range > LONGEST_RANGE then
            return nil
        end
        local low, form = tonumber(first), "%0" .. #first .. ".0f"
        local count = tonumber(last or first) + 0.0 - low + 1
        if count < 1 or #numbers + count > most then
            return nil
        end
        for offset = 0, count - 1 do
            numbers[#numbers + 1] = form:format(low + offset)
        end
    end
    return numbers[1] and numbers
end

-- Parses one name, such as "n[1-2]x[3-4]y". Returns its brackets that have several numbers, each with the text before
-- it, and the text after the last. Returns nil if the brackets are malformed or too many, or give more than `most`
-- names.
local function parse(name, most)
    local brackets, text, position = {}, "", 1
    for _ = 0, MOST_BRACKETS do
        local head, ranges, after = name:match("^([^%[]*)%[([^%]]*)%]()", position)
        if not head then
            return most >= 1 and brackets or nil, text .. name:sub(position)
        end
        local numbers = numbers_in(ranges, most)
        if not numbers then
            return nil
        elseif numbers[2] then
            brackets[#brackets + 1] = {head = text .. head, numbers = numbers}
            text, most = "", most / #numbers
        else
            text = text .. head .. numbers[1]
        end
        position = after
    end
end

-- Calls `add` with each name that starts with `prefix`. Stops and returns false as soon as `add` does.
local function combine(prefix, brackets, index, tail, add)
    local bracket = brackets[index]
    if not bracket then
        return add(prefix .. tail)
    end
    prefix = prefix .. bracket.head
    for _, number in ipairs(bracket.numbers) do
        if not combine(prefix .. number, brackets, index + 1, tail, add) then
            return false
        end
    end
    return true
end

-- The names in `list`. Returns nil, so that the caller leaves the list to Slurm, if it is malformed, has more than
-- `most` names, or has many long names for which the optional `is_known(name)` is false.
function hostlist.expand(list, most, is_known)
    if #list > (most + 1) * BYTES_PER_NAME then
        return nil
    end
    local names, unknown = {}, 0
    local function add(name)
        names[#names + 1] = name
        if is_known and #name >= PARTLY_HASHED and not is_known(name) then
            unknown = unknown + 1
        end
        return #name <= LONGEST_NAME and unknown <= MOST_UNKNOWN
    end
    local start, depth = 1, 0
    for position, mark in (list .. ","):gmatch("()([%[%], ])") do
        depth = depth + (mark == "[" and 1 or mark == "]" and -1 or 0)
        if depth < 0 or depth > 1 then
            return nil
        elseif depth == 0 and mark ~= "]" then
            if position > start then
                local brackets, tail = parse(list:sub(start, position - 1), most - #names)
                if not (brackets and combine("", brackets, 1, tail, add)) then
                    return nil
                end
            end
            start = position + 1
        end
    end
    return depth == 0 and names or nil
end

-- The reverse of `expand`. Only a name's last number is folded.
function hostlist.fold(names)
    local items, head, first, last = {}, nil, nil, nil
    local function close()
        if head then
            items[#items + 1] = first == last and head .. first or head .. "[" .. first .. "-" .. last .. "]"
        end
    end
    for _, name in ipairs(names) do
        local prefix, digits = name:match("^(.*%D)(%d*)$")
        if not prefix then
            prefix, digits = "", name
        end
        local is_next = prefix == head and last ~= "" and #last < 10
            and digits == string.format("%0" .. #first .. ".0f", tonumber(last) + 1)
        if not is_next then
            close()
            head, first = prefix, digits
        end
        last = digits
    end
    close()
    return table.concat(items, ",")
end

return hostlist
