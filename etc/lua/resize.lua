-- Gives a waiting fraction another size or another number of retries, and leaves the rest of its request as it is.
-- A retry is such an update, which the job's node makes as its owner.
local use = ...
local growth = use("growth")
local placement = use("placement")
local reach = use("reach")
local record = use("record")
local refuse = use("refusal").raise
local request = use("request")
local settings = use("settings")
local sizes = use("sizes")
local tres = use("tres")

local resize = {}

local PARTS = {gpu_mem = "size", vram = "size", gpu_frac = "size", shard = "size", gpu_retry = "retries"}
local RESUBMIT = "; cancel it and submit it again"

-- The items for `size` and `retries`, if the change has one or both and nothing else about GPUs.
function resize.asked(change)
    local asked = {}
    for _, field in ipairs(tres.FIELDS) do
        for _, item in ipairs(tres.split(change[field])) do
            local part = tres.is_fraction(item) and PARTS[item.name]
            if part and not asked[part] then
                asked[part] = item
            elseif tres.is_fraction(item) or item.name == "gpu" then
                return nil
            end
        end
    end
    return next(asked) and asked
end

local function new_request(change, job, shards, asked, old)
    local items = {asked.size}
    if asked.size and asked.size.name == "shard" then
        items[1] = tres.parse(tres.bare("shard", nil, select(2, tres.type_and_count(asked.size)) or 0))
    end
    items[#items + 1] = asked.retries
    for _, item in ipairs(record.items(job, shards, job.min_nodes)) do
        local is_replaced = item.name == "gpu_retry" or (asked.size and PARTS[item.name])
        items[#items + 1] = not is_replaced and item or nil
    end
    local fraction = request.parse(items)
    if fraction.mode ~= old.mode then
        refuse("a waiting fraction can get another size, but not another mode" .. RESUBMIT)
    elseif not old.most and asked.retries and fraction.retries > 0 then
        refuse("%s: only a job that was submitted with retries can have them" .. RESUBMIT, asked.retries.bare)
    end
    -- Slurm passes our own result through here again for each further task of an array.
    local passed_on = record.parse({tres_per_socket = change.tres_per_socket}).retries
    fraction.retries = fraction.retries or request.is_retry_count(passed_on or -1) and passed_on or old.retries
    fraction.job, fraction.may_retry = job, old.most ~= nil and fraction.retries > 0
    for _, key in ipairs({"after", "key", "most", "most_limit", "was", "first"}) do
        fraction[key] = old[key]
    end
    return fraction
end

local function scale_ceiling(fraction, old, shards)
    local most = math.max(old.most_limit or old.most, old.limit, shards)
    fraction.ceiling = {shards = math.min(math.ceil(old.limit * shards / old.shards), most)}
end

-- The planner has given each of the job's GPUs an item. They stay, since that is how it knows a job that it has placed.
local function new_shards(list, fraction)
    local items, others = {}, tres.without(list, "shard")
    for _, item in ipairs(tres.split(list)) do
        if item.name == "shard" and (settings.planner or not items[1]) then
            local gres_type = settings.planner and tres.type_and_count(item) or fraction.gres_type
            items[#items + 1] = tres.item("shard", gres_type, fraction.shards)
        end
    end
    items[#items + 1] = others ~= "" and {text = others} or nil
    return tres.join(items)
end

-- `shards` is one of the job's own items. Returns what reach.lua must know of the new fraction.
function resize.apply(change, job, part_list, shards, asked)
    local old = record.parse(job)
    local fraction = new_request(change, job, shards, asked, old)
    local scope = reach.scope({partition = change.partition or job.partition}, part_list)
    local gres_type, nodes = tres.type_and_count(shards) or false, old.total_gpus / fraction.gpus
    local size = (fraction.size.mib or fraction.size.shards) and sizes.in_shards(fraction.size)
    if old.most and asked.retries and (size or 0) > old.shards then
        fraction.was = (job.restart_cnt or 0) > 0 and old.shards or nil
        fraction.first = fraction.was and (old.first or old.was)
        if old.ceiling then
            scale_ceiling(fraction, old, size)
        end
    end
    if old.most and not settings.planner then
        old.gpus = fraction.gpus
        local limit = math.max(size or 0, fraction.ceiling and sizes.in_shards(fraction.ceiling, 0) or 0)
        fraction.kept_type = growth.gres_type(old, gres_type, scope, nodes, change.exc_nodes, limit)
    end
    placement.place(fraction, scope, math.huge)
    local before = settings.planner and reach.lacking(placement.need(old))
        or reach.excluded(gres_type, placement.need(old))
    -- The job's present exclusions cannot be read from here, and new ones would replace them.
    if not change.exc_nodes and fraction.excluded ~= before then
        refuse("%s suits other nodes than the present size; add ExcNodeList= with the nodes that you exclude, if any",
            fraction.said.size)
    end
    for _, field in ipairs({"tres_per_node", "tres_per_task"}) do
        local list = new_shards(job[field], fraction)
        if change[field] or list ~= tres.without(job[field], "shard") then
            change[field] = list
        end
    end
    local updated = {tres_per_socket = job.tres_per_socket}
    record.attach(updated, fraction, nodes)
    change.tres_per_socket = updated.tres_per_socket
    return placement.need(fraction)
end

return resize
