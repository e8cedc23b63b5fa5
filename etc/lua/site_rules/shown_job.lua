-- A job as the site's own job_submit rules see it. See disguise.lua.
local use = ...
local auto_size = use("history/auto_size")
local comment_marks = use("request/comment_marks")
local disguise = use("site_rules/disguise")
local gpu_counts = use("options/gpu_counts")
local job_fields = use("lib/job_fields")
local per_gpu = use("options/per_gpu")
local proxies = use("site_rules/proxies")
local retryable = use("request/retryable")
local settings = use("settings")
local stored_request = use("request/stored_request")
local tres = use("lib/tres")

local shown_job = {}

-- Puts back the model that srun has taken out of a list (see client/filter.lua).
local function with_model(list, model)
    local items = tres.split(list)
    for index, item in ipairs(items) do
        local gres_type, count = tres.type_and_count(item)
        items[index] = item.name == "gpu" and count and not gres_type and tres.item("gpu", model, count) or item
    end
    return disguise.text_of(items)
end

-- Moves the GPUs and shards that are counted per job, task or socket from `shown` to the items per node, and returns
-- those. It works on a copy of the job, since the rule may yet change the counts of nodes and tasks.
local function gather(job, per_node, shown)
    local draft = setmetatable({}, {__index = job})
    local ok, items, rest = pcall(function()
        per_gpu.settle_counts(draft, per_node)
        return gpu_counts.gather(draft, per_node, job_fields.counts(draft))
    end)
    if not ok then
        return tres.split(per_node)
    end
    for _, field in ipairs(tres.FIELDS) do
        shown[field] = disguise.text_of(rest[field])
    end
    return items
end

-- Reads a new job for `submission` below. Returns nil if the rule can see the job as it is. Otherwise the result has
-- the fields to be `shown`, the `key` and text that the comment `carried`, and for a fraction its `items` and the
-- request `wanted`.
function shown_job.read(job)
    local comment, key, carried = comment_marks.take(job.comment)
    local per_node = comment_marks.per_node(job.tres_per_node, key, carried)
    local is_fraction = tres.job_has_fraction(job, per_node)
    if not (is_fraction or key) then
        return nil
    end
    local shown, items = {comment = comment ~= "" and comment or false}, nil
    if is_fraction then
        for _, field in ipairs(tres.FIELDS) do
            shown[field] = job[field] or false
        end
        local has_other_lists = shown.tres_per_job or shown.tres_per_task or shown.tres_per_socket
        items = has_other_lists and gather(job, per_node, shown) or tres.split(per_node)
    elseif key == "model" and settings.retyped[carried] then
        for _, field in ipairs(tres.FIELDS) do
            shown[field] = with_model(job[field], carried)
        end
    end
    return {shown = shown, key = key, carried = carried, items = items, wanted = items and disguise.parse(items)}
end

local function shards_of(job, found)
    local wanted = found.wanted
    if not wanted.size.auto then
        return disguise.shards(wanted)
    end
    -- The history's key may depend on the comment, so the client's mark is hidden.
    job = found.key and proxies.overlay(job, {comment = found.shown.comment}) or job
    local most, may_lack_log = disguise.largest_gpu(wanted)
    local can_retry = retryable.is_possible(job, wanted) and not may_lack_log
    return (auto_size.shards(job, settings.min_shards, most, can_retry, true))
end

-- Returns a new job as the rule is to see it, and a function that carries the rule's changes over to `job` and
-- returns whether the rule has set a size. `found` is the result of `read`. With `larger_shards`, the fraction is shown
-- at that size (see growth_limit.lua).
function shown_job.submission(job, found, knows_shards, larger_shards)
    local shown, key, carried, restore = found.shown, found.key, found.carried, nil
    if found.wanted then
        local shards = larger_shards or shards_of(job, found)
        local how = {knows_shards = knows_shards, is_trial = larger_shards ~= nil}
        shown.tres_per_node, restore, shown.fraction = disguise.apply(found.items, found.wanted, shards, how)
    end
    local proxy, changed = proxies.overlay(job, shown, "tres_per_node")

    return proxy, function()
        local items, sets_size
        if changed.tres_per_node or changed.tres_per_job or changed.tres_per_task or changed.tres_per_socket then
            if restore then
                items, sets_size = restore(shown.tres_per_node)
                shown.tres_per_node = disguise.text_of(items)
            end
            for _, field in ipairs(tres.FIELDS) do
                job[field] = shown[field] or ""
            end
            -- The request is in the job's own fields now, so the mark must not repeat it.
            carried = ""
        end
        if key or changed.comment then
            job.comment = key and comment_marks.put(shown.comment or nil, key, carried) or shown.comment or ""
        end
        return sets_size
    end
end

-- Returns a queued or running job as the site's rule on updates is to see it.
function shown_job.existing(job, knows_shards)
    local shown, shard = {}, nil
    for _, field in ipairs(tres.FIELDS) do
        local kept = {}
        for _, item in ipairs(tres.split(job[field])) do
            shard = shard or (item.name == "shard" and item)
            if item.name ~= "shard" and not item.name:find("^sf1/") then
                kept[#kept + 1] = item
            end
        end
        shown[field] = disguise.text_of(kept)
    end
    if not shard then
        return job
    end
    local items = stored_request.items(job, shard, job.min_nodes)
    for _, item in ipairs(tres.split(shown.tres_per_node or nil)) do
        items[#items + 1] = item
    end
    local wanted = disguise.parse(items)
    local list, _, fraction = disguise.apply(items, wanted, disguise.shards(wanted), {knows_shards = knows_shards})
    shown.tres_per_node, shown.fraction = list, fraction
    return (proxies.overlay(job, shown, "tres_per_node"))
end

return shown_job
