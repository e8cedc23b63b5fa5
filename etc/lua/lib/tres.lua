-- Slurm's lists of resources, such as "gres/gpu:h100:2,cpu=4", as lists of items.
local use = ...
local job_fields = use("lib/job_fields")
local refuse = use("lib/refusal").raise
local settings = use("settings")

local tres = {}

local LONGEST_LIST = job_fields.LONGEST_LIST

-- Slurm 23.11 changed the prefix. It also added this flag, which therefore reveals an upgrade of Slurm since the
-- settings were written.
local PREFIX = (settings.release >= 2311 or (slurm and slurm.GRES_ONE_TASK_PER_SHARING)) and "gres/" or "gres:"

-- The fields of a job that can hold GRES.
tres.FIELDS = {"tres_per_node", "tres_per_job", "tres_per_task", "tres_per_socket"}

-- An item has `text` (as it came), `bare` (without "gres/"), `name`, and `value` (what follows the name).
function tres.parse(text)
    -- sbatch and srun add the prefix, even to an item that has it, while slurmrestd adds none.
    local first = text:match("^%s*()")
    while text:find("^gres[:/]", first) do
        first = text:match("^%s*()", first + 5)
    end
    local bare = text:match("^.*%S", first) or ""
    local name, value = bare:match("^([^:=]*)[:=]?(.*)$")
    return {text = text, bare = bare, name = name, value = value}
end

-- One submission reads the same list several times, so the last result is kept.
local last_list, last_items = "", {}

local function items_of(list)
    if list ~= last_list then
        local items = {}
        for text in list:gmatch("[^,]+") do
            items[#items + 1] = tres.parse(text)
        end
        last_list, last_items = list, items
    end
    return last_items
end

-- The items of a list, which may be nil. The caller may change the result, but not the text of its items. A list that
-- is too long becomes one item without a name, so that it stays as it is and Slurm refuses it.
function tres.split(list)
    local items = {}
    if list and #list > LONGEST_LIST then
        items[1] = {text = list, bare = list, name = "", value = ""}
    elseif list and list ~= "" then
        for index, item in ipairs(items_of(list)) do
            items[index] = item
        end
    end
    return items
end

function tres.check_length(list)
    if list and #list > LONGEST_LIST then
        refuse("the list of GRES is longer than %s characters; shorten it", LONGEST_LIST)
    end
end

-- Joins items into a list. cli_filter passes "bare" as `form`, since the client adds the prefix itself.
function tres.join(items, form)
    local texts = {}
    for index, item in ipairs(items) do
        texts[index] = item[form or "text"]
    end
    return table.concat(texts, ",")
end

-- The first item of this name in a list, which may be nil.
function tres.find(list, name)
    if not list then
        return nil
    end
    for _, item in ipairs(tres.split(list)) do
        if item.name == name then
            return item
        end
    end
end

function tres.without(list, name)
    local kept = {}
    for _, item in ipairs(tres.split(list)) do
        if item.name ~= name then
            kept[#kept + 1] = item
        end
    end
    return tres.join(kept)
end

-- The type (or nil) and count of an item such as gpu:h100:2. The count is nil if it is malformed.
function tres.type_and_count(item)
    if item.value == "" then
        return nil, 1
    end
    if item.value:find("^%d+$") then
        return nil, tonumber(item.value)
    end
    local gres_type, count = item.value:match("^([^:=]+)[:=](.*)$")
    if not gres_type then
        return item.value:lower(), 1
    end
    return gres_type:lower(), count:find("^%d+$") and tonumber(count) or nil
end

-- The text of an item without its prefix, such as "gpu:h100:2" or "shard:8".
function tres.bare(name, gres_type, count)
    return string.format("%s%s:%.0f", name, gres_type and ":" .. gres_type or "", count)
end

-- An item in the form that this release of slurmctld reads.
function tres.item(name, gres_type, count)
    local bare = tres.bare(name, gres_type, count)
    return {text = PREFIX .. bare, bare = bare}
end

-- Whether an item asks for a fraction. If the site's nodes have a real GRES of one of our names, that name does not.
function tres.is_fraction(item)
    return settings.gres_names[item.name] == true
end

function tres.is_gpu_or_fraction(item)
    return item.name == "gpu" or settings.gres_names[item.name] == true
end

-- Whether a list has an item that asks for a fraction, or else one named `also`. Of a list that is too long,
-- only the first items count.
function tres.has_fraction(list, also)
    if not list or list == "" then
        return false
    elseif #list > LONGEST_LIST then
        list = list:sub(1, LONGEST_LIST):match("^.*[,:=]") or ""
    end
    for _, item in ipairs(items_of(list)) do
        if tres.is_fraction(item) or item.name == also then
            return true
        end
    end
    return false
end

-- Whether any of a job's lists asks for a fraction. `per_node` is used in place of job.tres_per_node.
function tres.job_has_fraction(job, per_node)
    for _, field in ipairs(tres.FIELDS) do
        local list = field == "tres_per_node" and per_node or job[field]
        if list and tres.has_fraction(list) then
            return true
        end
    end
    return false
end

return tres
