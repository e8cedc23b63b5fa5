-- What a site's own rules see. They were written for whole GPUs, so every fraction looks like the request for the
-- GPUs that it lies on, such as gres/gpu:h100:1. The field `fraction` has its size and mode.
local use = ...
local carrier = use("carrier")
local cli_options = use("cli_options")
local options = use("options")
local per_gpu = use("per_gpu")
local placement = use("placement")
local record = use("record")
local request = use("request")
local retry = use("retry")
local settings = use("settings")
local shape = use("shape")
local sizes = use("sizes")
local tres = use("tres")

local view = {}

-- A rule cannot set these for a fraction: its clock is shared, and srun could not be rid of the rest.
local PER_GPU = {}
for name in ("tres_freq mem-per-gpu cpus-per-gpu ntasks-per-gpu gpu-freq gpu-bind"):gmatch("%S+") do
    PER_GPU[name] = true
end

-- `real` with the values in `shown` laid over it, where false stands for nil. Changes to those stay in `shown`,
-- and the second result names them.
local function overlay(real, shown, alias)
    local meta, changed = {}, {}
    -- Slurm's own functions find their data there.
    for key, value in pairs(getmetatable(real) or {}) do
        meta[key] = value
    end
    function meta.__index(_, name)
        name = name == "gres" and alias or name
        if shown[name] == nil then
            return real[name]
        end
        return shown[name] or nil
    end
    function meta.__newindex(_, name, value)
        name = name == "gres" and alias or name
        if shown[name] ~= nil or (shown.fraction and PER_GPU[name]) then
            value = value ~= "" and value or false
            shown[name], changed[name] = value, changed[name] or value ~= shown[name]
        else
            real[name] = value
        end
    end
    return setmetatable({}, meta), changed
end

local function text_of(items)
    return #items > 0 and tres.join(items)
end

-- A share counts on the largest GPU that it could get.
local function shards_of(wanted, job)
    local most, may_lack_log = 0, false
    for _, kind in ipairs((wanted.size.share or wanted.size.auto) and settings.kinds or {}) do
        for _, group in ipairs(kind.gpus) do
            if (wanted.model or group.model) == group.model and group.shards > 0 then
                most, may_lack_log = math.max(most, group.shards), may_lack_log or placement.lacks_log(kind)
            end
        end
    end
    if wanted.size.auto and job then
        local can_retry = retry.is_possible(job, wanted) and not may_lack_log
        return (use("history").shards(job, settings.min_shards, most, can_retry))
    end
    -- A client cannot read the history.
    return sizes.in_shards(wanted.size.auto and settings.auto_size or wanted.size, most)
end

-- A request that ours will refuse is shown as one GPU, since the rule may yet mend it.
local function parse(items)
    local ok, wanted = pcall(request.preview, items)
    return ok and wanted or {gpus = 1, mode = "timeslice", size = {shards = 0}}
end

-- A fraction's items, as the list to show and a function that turns the rule's list into the job's. That also tells
-- whether the rule has written a fraction of its own.
local function disguise(items, wanted, how)
    local shards = how.trial or shards_of(wanted, how.job)
    local gpu = not how.has_count and tres.item("gpu", wanted.model, wanted.gpus)
    local shard = how.knows_shards and tres.item("shard", wanted.model, shards)
    local list = {gpu or nil}
    for _, item in ipairs(items) do
        list[#list + 1] = not (tres.is_fraction(item) or (gpu and item.name == "gpu")) and item or nil
    end
    list[#list + 1] = shard or nil

    local function restore(text)
        local kept, has_gpu, same_gpu, has_own = {}, not gpu, false, false
        for _, item in ipairs(tres.split(text or nil)) do
            has_gpu = has_gpu or item.name == "gpu"
            if gpu and not same_gpu and item.bare == gpu.bare then
                same_gpu = true
            elseif not (shard and item.bare == shard.bare) then
                has_own = has_own or tres.is_fraction(item)
                kept[#kept + 1] = item
            end
        end
        for _, item in ipairs(items) do
            if (item.name == "gpu" and same_gpu) or (tres.is_fraction(item) and has_gpu and not has_own) then
                kept[#kept + 1] = item
            end
        end
        return kept, has_own
    end
    local fraction = {mib = shards * settings.shard_mib, mode = wanted.mode, is_trial = how.trial ~= nil}
    return text_of(list), restore, fraction
end

-- srun leaves out a model whose GPUs have other types now.
local function with_model(list, model)
    local items = tres.split(list)
    for index, item in ipairs(items) do
        local gres_type, count = tres.type_and_count(item)
        items[index] = item.name == "gpu" and count and not gres_type and tres.item("gpu", model, count) or item
    end
    return text_of(items)
end

-- A new job. Returns what to show, and a function that carries the rule's changes over and tells whether they
-- include a size. With `trial`, the fraction is shown with that many shards (see rule_trial.lua).
-- For a job whose own words ask for retries, `follow()` returns what is to stand for it from then on.
function view.submission(job, knows_shards, trial, follow)
    local comment, key, carried = carrier.take(job.comment)
    local per_node = carrier.per_node(job.tres_per_node, key, carried)
    local is_fraction = tres.job_has_fraction(job, per_node)
    if not (is_fraction or key) then
        return job
    end
    local shown, restore = {comment = comment ~= "" and comment or false}, nil
    if is_fraction then
        local items = tres.split(per_node)
        for _, field in ipairs(tres.FIELDS) do
            shown[field] = job[field] or false
        end
        if shown.tres_per_job or shown.tres_per_task or shown.tres_per_socket then
            -- On a copy, since the rule may yet change the counts.
            local draft = setmetatable({}, {__index = job})
            local ok, gathered, rest = pcall(function()
                per_gpu.settle_shape(draft, per_node)
                return options.gather(draft, per_node, shape.of(draft))
            end)
            for _, field in ipairs(ok and tres.FIELDS or {}) do
                items, shown[field] = gathered, text_of(rest[field])
            end
        end
        local wanted = parse(items)
        if follow and job.script and retry.is_wanted(wanted) then
            job = follow()
        end
        local uncarried = key and overlay(job, {comment = shown.comment}) or job
        local how = {job = uncarried, knows_shards = knows_shards, trial = trial}
        shown.tres_per_node, restore, shown.fraction = disguise(items, wanted, how)
    elseif key == "model" and settings.retyped[carried] then
        for _, field in ipairs(tres.FIELDS) do
            shown[field] = with_model(job[field], carried)
        end
    end
    local shown_job, changed = overlay(job, shown, "tres_per_node")

    return shown_job, function()
        local items, sets_size
        if changed.tres_per_node or changed.tres_per_job or changed.tres_per_task or changed.tres_per_socket then
            if restore then
                items, sets_size = restore(shown.tres_per_node)
                shown.tres_per_node = text_of(items)
            end
            for _, field in ipairs(tres.FIELDS) do
                job[field] = shown[field] or ""
            end
            -- The job has the request itself now.
            carried = ""
        end
        if key or changed.comment then
            job.comment = key and carrier.put(shown.comment or nil, key, carried) or shown.comment or ""
        end
        return sets_size
    end
end

-- A job that exists, for the rule on updates.
function view.record(job, knows_shards)
    local shown, shard = {}, nil
    for _, field in ipairs(tres.FIELDS) do
        local kept = {}
        for _, item in ipairs(tres.split(job[field])) do
            shard = shard or (item.name == "shard" and item)
            kept[#kept + 1] = item.name ~= "shard" and not item.name:find("^sf1/") and item or nil
        end
        shown[field] = text_of(kept)
    end
    if not shard then
        return job
    end
    local items = record.items(job, shard, job.min_nodes)
    for _, item in ipairs(tres.split(shown.tres_per_node or nil)) do
        items[#items + 1] = item
    end
    local list, _, fraction = disguise(items, parse(items), {job = job, knows_shards = knows_shards})
    shown.tres_per_node, shown.fraction = list, fraction
    return (overlay(job, shown, "tres_per_node"))
end

-- The options of sbatch, salloc or srun.
function view.options(cli, knows_shards)
    if not tres.has_fraction(cli.gres) then
        return cli
    end
    local items = tres.split(cli.gres)
    local has_count = cli_options.given(cli, "gpus") or cli_options.given(cli, "gpus-per-node")
    local list, restore, fraction = disguise(items, parse(items), {knows_shards = knows_shards, has_count = has_count})
    local shown = {gres = list, fraction = fraction}
    return overlay(cli, shown), function()
        if shown.gres ~= list then
            cli.gres = tres.join((restore(shown.gres)), "bare")
        end
    end
end

return view
