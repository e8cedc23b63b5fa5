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
local resize = use("resize")
local settings = use("settings")
local shape = use("shape")
local tres = use("tres")
local whole_gpu = use("whole_gpu")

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

local function changes_nodes(change)
    return shape.given(change.min_nodes) or shape.given(change.max_nodes)
end

local function changes_tasks(change)
    return shape.given(change.num_tasks) or shape.given16(change.ntasks_per_node)
end

local function update_fraction(change, job, part_list, shards, per_task)
    local is_pending = job.job_state % 256 == 0
    local asked = is_pending and resize.asked(change)
    check_gres(change, job, asked)
    if per_task and (changes_tasks(change) or (is_pending and changes_nodes(change))) then
        refuse("this fraction is tied to the job's counts of nodes and tasks" .. RESUBMIT)
    end
    if change.partition then
        options.shared_scope(change, part_list)
    end
    cluster.follow(part_list)
    local need = placement.need(record.parse(job))
    if asked then
        need = resize.apply(change, job, part_list, shards, asked)
    end
    if settings.planner then
        if is_pending and (change.req_nodes or changes_nodes(change)) then
            refuse("the planner chooses this job's nodes" .. RESUBMIT)
        elseif shape.given(change.begin_time, math.huge) then
            hold.keep(change)
        end
        return change.exc_nodes and reach.exclude(change, reach.lacking(need))
    end
    local gres_type = tres.type_and_count(asked and shards_of(change) or shards) or false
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
        local asked = shards and resize.asked(change)
        local is_in_our_words = asked and (asked.retries or asked.size.name ~= "shard")
        if not (is_in_our_words and job.job_state % 256 == 0) then
            return check_admin(change)
        end
    end
    if shards then
        update_fraction(change, job, part_list, shards, per_task)
    else
        update_other(change, job, part_list)
    end
end
