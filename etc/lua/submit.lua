-- A new job: refuses it, or rewrites its fraction to shards in the right pool and records the request.
local use = ...
local apart = use("apart")
local carrier = use("carrier")
local fraction_partition = use("fraction_partition")
local give_way = use("give_way")
local history = use("history")
local hold = use("hold")
local node_size = use("node_size")
local options = use("options")
local per_gpu = use("per_gpu")
local placement = use("placement")
local reach = use("reach")
local record = use("record")
local refusal = use("refusal")
local request = use("request")
local retry = use("retry")
local settings = use("settings")
local several_gpus = use("several_gpus")
local shape = use("shape")
local tres = use("tres")
local whole_gpu = use("whole_gpu")

-- `rest` holds the items of each field that are not ours. Returns notes for the user.
local function write_shards(job, fraction, rest, counts)
    local notes = {}
    if several_gpus.IS_PER_TASK then
        notes = several_gpus.one_task_per_gpu(job, fraction, rest, counts)
    end
    -- A direct srun gives its step the job's GRES per node. For several GPUs, Slurm would heap those on one.
    if not several_gpus.IS_PER_TASK or (fraction.from_srun and fraction.gpus == 1) then
        table.insert(rest.tres_per_node, 1, tres.item("shard", fraction.gres_type, fraction.shards))
    end
    for _, field in ipairs(tres.FIELDS) do
        if job[field] or #rest[field] > 0 then
            job[field] = tres.join(rest[field])
        end
    end
    return notes
end

local function submit_fraction(job, part_list, per_node, from_srun, context)
    options.check_cron(job.cron_job)
    fraction_partition(job, part_list)
    local scope, partition_note = options.shared_scope(job, part_list)
    per_gpu.check_component(job)
    if several_gpus.IS_PER_TASK then
        node_size.fit_tasks(job, per_node, scope)
    end
    per_gpu.settle_shape(job, per_node, scope)
    local counts = shape.of(job, scope.nodes)
    local items, rest = options.gather(job, per_node, counts)
    local fraction
    fraction, rest.tres_per_node = request.parse(items)
    fraction.from_srun, fraction.job = from_srun, job
    fraction.key, fraction.may_retry = history.key(job), retry.is_possible(job, fraction)
    options.check(job)
    several_gpus.check(fraction)
    placement.place(fraction, scope, counts.max_nodes or math.huge)

    local nodes = counts.nodes or counts.min_nodes or 1
    local retry_note, array_note = retry.apply(job, fraction, scope, nodes, context.allowed)
    per_gpu.apply(job, fraction.gpus, nodes, (scope.partitions or {})[1])
    local notes = write_shards(job, fraction, rest, counts)
    notes[#notes + 1] = partition_note
    notes[#notes + 1] = fraction.size_note
    notes[#notes + 1] = retry_note
    notes[#notes + 1] = array_note
    notes[#notes + 1] = give_way.apply(job, fraction, scope, context.jobs)
    reach.exclude(job, fraction.excluded)
    record.attach(job, fraction, nodes)
    if fraction.partial and not fraction.model and (job.features or job.prefer) then
        notes[#notes + 1] = refusal.message("this job is kept to one GPU type; if your constraint means "
            .. "another, name its model, as in gpu:MODEL:1")
    end
    if settings.planner then
        hold.apply(job)
        notes[#notes + 1] = "the planner will choose this job's GPU; until then squeue gives the reason BeginTime"
    end
    return notes
end

-- `context` may have `jobs`, Slurm's table of jobs where that is safe to read, and `allowed` (see retry.apply).
return function(job, part_list, context)
    local comment, key, carried = carrier.take(job.comment)
    if key then
        job.comment = comment
    end
    local admin_comment = job.admin_comment
    local stripped = admin_comment and record.strip(admin_comment)
    if stripped ~= admin_comment then
        job.admin_comment = stripped
    end
    local per_node = carrier.per_node(job.tres_per_node, key, carried)
    if tres.job_has_fraction(job, per_node) then
        return submit_fraction(job, part_list, per_node, key == "srun", context)
    end
    several_gpus.drop_inherited(job)
    local function scope()
        return reach.scope(job, part_list)
    end
    if next(settings.retyped) then
        reach.exclude(job, whole_gpu.apply(job, scope, key == "model" and carried or nil))
    end
    if settings.apart and apart.wants_gpus(job) then
        local found = scope()
        apart.check(found)
        reach.exclude(job, apart.excluded(found))
    end
end
