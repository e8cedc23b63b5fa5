-- Gives a waiting fraction another size or another number of retries, and leaves the rest of its request as it is.
-- A retry is such an update, which the job's node makes as its owner.
local use = ...
local gpu_needs = use("place/gpu_needs")
local growth = use("place/growth")
local job_scope = use("place/job_scope")
local parser = use("request/parser")
local placement = use("place/placement")
local refusal = use("lib/refusal")
local settings = use("settings")
local sizes = use("request/sizes")
local stored_request = use("request/stored_request")
local tres = use("lib/tres")
local type_choice = use("place/type_choice")

local refuse = refusal.raise
local resize = {}

local PARTS = {gpu_mem = "size", vram = "size", gpu_frac = "size", shard = "size", gpu_retry = "retries"}
local RESUBMIT = refusal.RESUBMIT

-- The items that give the new `size` and `retries`, if the change has one or both and nothing else about GPUs.
function resize.asked(change)
    local asked = {}
    for _, field in ipairs(tres.FIELDS) do
        for _, item in ipairs(tres.split(change[field])) do
            local part = tres.is_fraction(item) and PARTS[item.name]
            if part and not asked[part] then
                asked[part] = item
            elseif tres.is_gpu_or_fraction(item) then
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
    for _, item in ipairs(stored_request.items(job, shards, job.min_nodes)) do
        local is_replaced = item.name == "gpu_retry" or (asked.size and PARTS[item.name])
        if not is_replaced then
            items[#items + 1] = item
        end
    end
    local fraction = parser.parse(items)
    if fraction.mode ~= old.mode then
        refuse("a waiting fraction can get another size, but not another mode; " .. RESUBMIT)
    elseif not old.most and asked.retries and fraction.retries > 0 then
        refuse("%s: only a job that was submitted with retries can have them; " .. RESUBMIT, asked.retries.bare)
    end
    -- For each further task of an array, Slurm passes the change through the plugin again, as we have rewritten it.
    local passed_on = stored_request.parse({tres_per_socket = change.tres_per_socket}).retries
    fraction.retries = fraction.retries or parser.is_retry_count(passed_on or -1) and passed_on or old.retries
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

-- A list of GRES with the fraction's new size. The planner gives each of a job's GPUs an item of its own. Those items
-- stay, since the planner knows by them that it has placed the job.
local function new_shards(list, fraction)
    local items, others = {}, tres.without(list, "shard")
    for _, item in ipairs(tres.split(list)) do
        if item.name == "shard" and (settings.planner or not items[1]) then
            local gres_type = settings.planner and tres.type_and_count(item) or fraction.gres_type
            items[#items + 1] = tres.item("shard", gres_type, fraction.shards)
        end
    end
    if others ~= "" then
        items[#items + 1] = {text = others}
    end
    return tres.join(items)
end

-- Rewrites `change` so that it resizes the job. `shards` is the job's item of shards. Returns the new fraction's need
-- (see place/gpu_needs.lua).
function resize.apply(change, job, part_list, shards, asked)
    local old = stored_request.parse(job)
    local fraction = new_request(change, job, shards, asked, old)
    local scope = job_scope.of({partition = change.partition or job.partition}, part_list)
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
    local before = type_choice.excluded(gres_type, gpu_needs.of_fraction(old))
    -- job_submit cannot read the job's present exclusions, and new ones would replace them.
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
    stored_request.attach(updated, fraction, nodes)
    change.tres_per_socket = updated.tres_per_socket
    return gpu_needs.of_fraction(fraction)
end

return resize
