-- Slurm's lists of nodes, such as "n[01-04,7],gpu2".
local hostlist = {}

local function expand_name(name, names, most)
    local head, ranges, tail = name:match("^([^%[]*)%[([^%]]*)%](.*)$")
    if not head then
        names[#names + 1] = name
        return #names <= most
    end
    if not ranges:find("%d") then
        return false
    end
    for range in ranges:gmatch("[^,]+") do
        local first, last = range:match("^(%d+)%-(%d+)$")
        first = first or range:match("^%d+$")
        if not first or #range > 21 or tonumber(last or first) < tonumber(first) then
            return false
        end
        for number = tonumber(first), tonumber(last or first) do
            local digits = string.format("%0" .. #first .. ".0f", number)
            if not expand_name(head .. digits .. tail, names, most) then
                return false
            end
        end
    end
    return true
end

-- The names in `list`, or nil if it is malformed or has more than `most`. Slurm has the last word on those.
function hostlist.expand(list, most)
    local names, start, depth = {}, 1, 0
    for position, mark in (list .. ","):gmatch("()([%[%], ])") do
        depth = depth + (mark == "[" and 1 or mark == "]" and -1 or 0)
        if depth < 0 or depth > 1 then
            return nil
        elseif depth == 0 and mark ~= "]" then
            local name = list:sub(start, position - 1)
            if #name:gsub("%b[]", "0") > 64 or (name ~= "" and not expand_name(name, names, most)) then
                return nil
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
        local prefix, digits = name:match("^(.-)(%d*)$")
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
