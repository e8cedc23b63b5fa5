-- Handles a new job: refuses it, or rewrites its fraction to shards in the right pool and stores the request in it.
local use = ...
local comment_marks = use("request/comment_marks")
local conflicts = use("options/conflicts")
local give_way = use("submit/give_way")
local gpu_counts = use("options/gpu_counts")
local history_key = use("history/history_key")
local job_fields = use("lib/job_fields")
local job_scope = use("place/job_scope")
local node_size = use("options/node_size")
local parser = use("request/parser")
local partition_choice = use("place/partition_choice")
local per_gpu = use("options/per_gpu")
local placement = use("place/placement")
local planner_hold = use("place/planner_hold")
local refusal = use("lib/refusal")
local retry_setup = use("submit/retry_setup")
local retryable = use("request/retryable")
local retyped_gpus = use("place/retyped_gpus")
local separate_nodes = use("place/separate_nodes")
local settings = use("settings")
local stored_request = use("request/stored_request")
local task_per_gpu = use("submit/task_per_gpu")
local tres = use("lib/tres")
local type_choice = use("place/type_choice")

-- Writes the job's lists of GRES. `rest` has, for each of them, the items that are neither GPUs nor the fraction.
-- Returns notes for the user.
local function write_shards(job, fraction, rest, counts)
    local notes = {}
    if per_gpu.SHARDS_ARE_PER_TASK then
        notes = task_per_gpu.apply(job, fraction, rest, counts)
    end
    -- An srun outside a job gives its step the job's GRES per node. With several GPUs, Slurm would put all those shards
    -- on one.
    if not per_gpu.SHARDS_ARE_PER_TASK or (fraction.from_srun and fraction.gpus == 1) then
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
    conflicts.check_cron(job.cron_job)
    partition_choice.redirect(job, part_list)
    local scope, partition_note = partition_choice.drop_exclusive(job, part_list)
    per_gpu.check_component(job)
    if per_gpu.SHARDS_ARE_PER_TASK then
        node_size.fit_tasks(job, per_node, scope)
    end
    per_gpu.settle_counts(job, per_node, scope)
    local counts = job_fields.counts(job, scope.nodes)
    local items, rest = gpu_counts.gather(job, per_node, counts)
    local fraction
    fraction, rest.tres_per_node = parser.parse(items)
    fraction.from_srun, fraction.job = from_srun, job
    fraction.key, fraction.may_retry = history_key(job), retryable.is_possible(job, fraction)
    conflicts.check(job)
    task_per_gpu.check(fraction)
    placement.place(fraction, scope, counts.max_nodes or math.huge)

    local nodes = counts.nodes or counts.min_nodes or 1
    local retry_note, array_note = retry_setup.apply(job, fraction, scope, nodes, context.allowed)
    per_gpu.apply(job, fraction.gpus, nodes, (scope.partitions or {})[1])
    local notes = write_shards(job, fraction, rest, counts)
    notes[#notes + 1] = partition_note
    notes[#notes + 1] = fraction.size_note
    notes[#notes + 1] = retry_note
    notes[#notes + 1] = array_note
    notes[#notes + 1] = give_way.apply(job, fraction, scope, context.jobs)
    type_choice.exclude(job, fraction.excluded)
    stored_request.attach(job, fraction, nodes)
    if fraction.partial and not fraction.model and (job.features or job.prefer) then
        notes[#notes + 1] = refusal.message("this job is kept to one GPU type; if your constraint means "
            .. "another, name its model, as in gpu:MODEL:1")
    end
    if settings.planner then
        planner_hold.apply(job)
        notes[#notes + 1] = "the planner will choose this job's GPU; until then squeue gives the reason BeginTime"
    end
    return notes
end

-- `context` may have `jobs`, Slurm's table of jobs where that is safe to read, and `allowed` (see retry_setup.apply).
return function(job, part_list, context)
    local comment, key, carried = comment_marks.take(job.comment)
    if key then
        job.comment = comment
    end
    local admin_comment = job.admin_comment
    local stripped = admin_comment and stored_request.strip(admin_comment)
    if stripped ~= admin_comment then
        job.admin_comment = stripped
    end
    local per_node = comment_marks.per_node(job.tres_per_node, key, carried)
    if tres.job_has_fraction(job, per_node) then
        return submit_fraction(job, part_list, per_node, key == "srun", context)
    end
    task_per_gpu.drop_inherited(job)
    if next(settings.retyped) then
        type_choice.exclude(job, retyped_gpus.apply(job, job, part_list, key == "model" and carried or nil))
    end
    if settings.apart and separate_nodes.wants_gpus(job) then
        local scope = job_scope.of(job, part_list)
        separate_nodes.check(scope)
        type_choice.exclude(job, separate_nodes.excluded(scope))
    end
end
