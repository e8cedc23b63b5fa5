-- Handles `scontrol update`. An owner cannot change a job to or from a fraction, nor take a fraction out of its pool.
-- `change` has the fields that the update sets, and `job` is the job as it is.
local use = ...
local cluster = use("place/cluster")
local conflicts = use("options/conflicts")
local gpu_needs = use("place/gpu_needs")
local is_admin = use("lib/is_admin")
local job_fields = use("lib/job_fields")
local job_scope = use("place/job_scope")
local partition_choice = use("place/partition_choice")
local placement = use("place/placement")
local planner_hold = use("place/planner_hold")
local refusal = use("lib/refusal")
local resize = use("update/resize")
local retyped_gpus = use("place/retyped_gpus")
local separate_nodes = use("place/separate_nodes")
local settings = use("settings")
local stored_request = use("request/stored_request")
local tres = use("lib/tres")
local type_choice = use("place/type_choice")

local refuse = refusal.raise
local RESUBMIT = refusal.RESUBMIT

-- The job's shards, and whether they are counted per task.
local function shards_of(job)
    for _, field in ipairs({"tres_per_task", "tres_per_node", "tres_per_job", "tres_per_socket"}) do
        local item = tres.find(job[field], "shard")
        if item then
            return item, field == "tres_per_task"
        end
    end
end

-- An admin may set any GRES that Slurm knows, but our other names would be stored without being read.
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
        local holds_request = field == "tres_per_socket" or tres.find(job[field], "shard")
        if new and new ~= job[field] and (holds_request or tres.has_fraction(new, "gpu")) then
            refuse("of a fraction's GRES only the size can be changed, while it waits, as with Gres=%s:30G; for more, "
                .. RESUBMIT, settings.memory_name)
        end
    end
    local is_per_gpu = change.mem_per_tres or change.cpus_per_tres or job_fields.given16(change.ntasks_per_tres)
    if is_per_gpu or change.shared == 0 then
        refuse("options per GPU and whole nodes do not apply to a fractional job; " .. RESUBMIT .. " with whole GPUs")
    end
    conflicts.check_specialized(change.core_spec or change.thread_spec)
end

local function changes_nodes(change)
    return job_fields.given(change.min_nodes) or job_fields.given(change.max_nodes)
end

local function changes_tasks(change)
    return job_fields.given(change.num_tasks) or job_fields.given16(change.ntasks_per_node)
end

local function update_fraction(change, job, part_list, shards, per_task)
    local is_pending = job_fields.is_pending(job)
    local asked = is_pending and resize.asked(change)
    check_gres(change, job, asked)
    if per_task and (changes_tasks(change) or (is_pending and changes_nodes(change))) then
        refuse("this fraction is tied to the job's counts of nodes and tasks; " .. RESUBMIT)
    end
    if change.partition then
        partition_choice.drop_exclusive(change, part_list)
    end
    cluster.follow(part_list)
    local need = gpu_needs.of_fraction(stored_request.parse(job))
    if asked then
        need = resize.apply(change, job, part_list, shards, asked)
    end
    if settings.planner then
        if is_pending and (change.req_nodes or changes_nodes(change)) then
            refuse("the planner chooses this job's nodes; " .. RESUBMIT)
        elseif job_fields.given(change.begin_time, math.huge) then
            planner_hold.keep(change)
        end
        if change.exc_nodes then
            type_choice.exclude(change, type_choice.excluded(false, need))
        end
        return
    end
    local gres_type = tres.type_and_count(asked and shards_of(change) or shards) or false
    if change.exc_nodes then
        type_choice.exclude(change, type_choice.excluded(gres_type, need))
    end
    if change.req_nodes and is_pending then
        placement.check_nodes(cluster.expand(change.req_nodes) or {}, false, gres_type, need)
    end
end

local function update_other(change, job, part_list)
    for _, field in ipairs(tres.FIELDS) do
        if tres.has_fraction(change[field]) then
            refuse("a submitted job cannot be changed into a fraction; " .. RESUBMIT)
        end
    end
    local where = {partition = change.partition or job.partition}
    -- job_submit cannot read the job's present exclusions, and new ones would replace them.
    if next(settings.retyped) and retyped_gpus.apply(change, where, part_list) ~= "" then
        refuse("this GPU model can be chosen only at submission; " .. RESUBMIT)
    end
    if settings.apart and (separate_nodes.wants_gpus(job) or separate_nodes.wants_gpus(change)) then
        if change.exc_nodes then
            type_choice.exclude(change, separate_nodes.excluded(job_scope.of(where, part_list)))
        elseif not separate_nodes.wants_gpus(job) then
            refuse("at this site, whole GPUs can be asked for only at submission; " .. RESUBMIT)
        end
        if change.partition or (change.req_nodes and job_fields.is_pending(job)) then
            separate_nodes.check(job_scope.of({partition = where.partition, req_nodes = change.req_nodes}, part_list))
        end
    end
end

return function(change, job, part_list, uid)
    local shards, per_task = shards_of(job)
    if is_admin(uid) then
        local asked = shards and resize.asked(change)
        local uses_our_syntax = asked and (asked.retries or asked.size.name ~= "shard")
        if not (uses_our_syntax and job_fields.is_pending(job)) then
            return check_admin(change)
        end
    end
    if shards then
        update_fraction(change, job, part_list, shards, per_task)
    else
        update_other(change, job, part_list)
    end
end
