-- `scontrol update`: an owner cannot change a job to or from a fraction, nor take one out of its pool.
local use = ...
local apart = use("apart")
local cluster = use("cluster")
local hold = use("hold")
local is_admin = use("is_admin")
local options = use("options")
local placement = use("placement")
local reach = use("reach")
local record = use("record")
local refuse = use("refusal").raise
local request = use("request")
local settings = use("settings")
local shape = use("shape")
local tres = use("tres")
local whole_gpu = use("whole_gpu")

local SIZES = {gpu_mem = true, vram = true, gpu_frac = true, shard = true}
local RESUBMIT = "; cancel it and submit it again"

local function shard_item(list)
    for _, item in ipairs(tres.split(list)) do
        if item.name == "shard" then
            return item
        end
    end
end

-- The job's shards, and whether they are counted per task.
local function shards_of(job)
    for _, field in ipairs({"tres_per_task", "tres_per_node", "tres_per_job", "tres_per_socket"}) do
        local item = shard_item(job[field])
        if item then
            return item, field == "tres_per_task"
        end
    end
end

local function check_admin(change)
    for _, field in ipairs(tres.FIELDS) do
        for _, item in ipairs(tres.split(change[field])) do
            if tres.is_fraction(item) and item.name ~= "shard" then
                refuse("%s is read only at submission; set shards instead, of %s MiB each", item.bare,
                    settings.shard_mib)
            end
        end
    end
end

local function check_gres(change, job, is_resize)
    for _, field in ipairs(is_resize and {"tres_per_job"} or tres.FIELDS) do
        local new = change[field]
        local holds_request = field == "tres_per_socket" or shard_item(job[field])
        if new and new ~= job[field] and (holds_request or tres.has_fraction(new, "gpu")) then
            refuse("of a fraction's GRES only the size can be changed, while it waits, as with Gres=%s:30G; for more"
                .. RESUBMIT:gsub(";", ","), settings.memory_name)
        end
    end
    if change.mem_per_tres or change.cpus_per_tres or shape.given16(change.ntasks_per_tres) or change.shared == 0 then
        refuse("options per GPU and whole nodes do not apply to a fractional job" .. RESUBMIT .. " with whole GPUs")
    end
    options.check_specialized(change.core_spec or change.thread_spec)
end

local function size_in(change)
    local found = {}
    for _, field in ipairs(tres.FIELDS) do
        for _, item in ipairs(tres.split(change[field])) do
            found[#found + 1] = (tres.is_fraction(item) or item.name == "gpu") and item or nil
        end
    end
    return #found == 1 and SIZES[found[1].name] and tres.is_fraction(found[1]) and found[1]
end

-- Gives a waiting fraction another size, and leaves the rest of its request as it is. Slurm passes the result
-- through here again for each further task of an array.
local function resize(change, job, part_list, shards, size)
    local items = {size}
    for _, item in ipairs(record.items(job, shards, job.min_nodes)) do
        items[#items + 1] = not SIZES[item.name] and item or nil
    end
    if size.name == "shard" then
        items[1] = tres.parse(tres.bare("shard", nil, select(2, tres.type_and_count(size)) or 0))
    end
    local old, fraction = record.parse(job), request.parse(items)
    if fraction.mode ~= old.mode then
        refuse("a waiting fraction can get another size, but not another mode" .. RESUBMIT)
    end
    fraction.job, fraction.after = job, old.after
    placement.place(fraction, reach.scope({partition = change.partition or job.partition}, part_list), math.huge)
    local gres_type = tres.type_and_count(shards) or false
    local before = settings.planner and reach.lacking(placement.need(old))
        or reach.excluded(gres_type, placement.need(old))
    -- The job's present exclusions cannot be read from here, and new ones would replace them.
    if not change.exc_nodes and fraction.excluded ~= before then
        refuse("%s suits other nodes than the present size; add ExcNodeList= with the nodes that you exclude, if any",
            size.bare)
    end
    local item = tres.item("shard", settings.planner and gres_type or fraction.gres_type, fraction.shards)
    for _, field in ipairs({"tres_per_node", "tres_per_task"}) do
        local others = tres.without(job[field], "shard")
        if shard_item(job[field]) then
            change[field] = others == "" and item.text or item.text .. "," .. others
        elseif change[field] then
            change[field] = others
        end
    end
    local updated = {tres_per_socket = job.tres_per_socket}
    record.attach(updated, fraction, old.total_gpus / fraction.gpus)
    change.tres_per_socket = updated.tres_per_socket
    return placement.need(fraction)
end

local function changes_nodes(change)
    return shape.given(change.min_nodes) or shape.given(change.max_nodes)
end

local function changes_tasks(change)
    return shape.given(change.num_tasks) or shape.given16(change.ntasks_per_node)
end

local function update_fraction(change, job, part_list, shards, per_task)
    local is_pending = job.job_state % 256 == 0
    local size = is_pending and size_in(change)
    check_gres(change, job, size)
    if per_task and (changes_tasks(change) or (is_pending and changes_nodes(change))) then
        refuse("this fraction is tied to the job's counts of nodes and tasks" .. RESUBMIT)
    end
    if change.partition then
        options.shared_scope(change, part_list)
    end
    cluster.follow(part_list)
    local need = placement.need(record.parse(job))
    if size then
        need = resize(change, job, part_list, shards, size)
    end
    if settings.planner then
        if is_pending and (change.req_nodes or changes_nodes(change)) then
            refuse("the planner chooses this job's nodes" .. RESUBMIT)
        elseif shape.given(change.begin_time, math.huge) then
            hold.keep(change)
        end
        return change.exc_nodes and reach.exclude(change, reach.lacking(need))
    end
    local gres_type = tres.type_and_count(size and shards_of(change) or shards) or false
    if change.exc_nodes then
        reach.exclude(change, reach.excluded(gres_type, need))
    end
    if change.req_nodes and is_pending then
        placement.check_nodes(cluster.expand(change.req_nodes) or {}, false, gres_type, need)
    end
end

local function update_other(change, job, part_list)
    for _, field in ipairs(tres.FIELDS) do
        if tres.has_fraction(change[field]) then
            refuse("a submitted job cannot be changed into a fraction" .. RESUBMIT)
        end
    end
    local function scope()
        return reach.scope({partition = change.partition or job.partition}, part_list)
    end
    -- The job's present exclusions cannot be read from here, and new ones would replace them.
    if next(settings.retyped) and whole_gpu.apply(change, scope) ~= "" then
        refuse("this GPU model can be chosen only at submission" .. RESUBMIT)
    end
    if settings.apart and (apart.wants_gpus(job) or apart.wants_gpus(change)) then
        if change.exc_nodes then
            reach.exclude(change, apart.excluded(scope()))
        elseif not apart.wants_gpus(job) then
            refuse("at this site, whole GPUs can be asked for only at submission" .. RESUBMIT)
        end
        if change.partition or (change.req_nodes and job.job_state % 256 == 0) then
            apart.check(reach.scope({partition = change.partition or job.partition, req_nodes = change.req_nodes},
                part_list))
        end
    end
end

return function(change, job, part_list, uid)
    local shards, per_task = shards_of(job)
    if is_admin(uid) then
        local size = shards and size_in(change)
        if not (size and size.name ~= "shard" and job.job_state % 256 == 0) then
            return check_admin(change)
        end
    end
    if shards then
        update_fraction(change, job, part_list, shards, per_task)
    else
        update_other(change, job, part_list)
    end
end
