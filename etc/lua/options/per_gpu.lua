-- Options that count per GPU. Slurm applies them to whole GPUs only, so they are turned into counts of nodes, tasks,
-- CPUs and memory that mean the same.
local use = ...
local conflicts = use("options/conflicts")
local job_fields = use("lib/job_fields")
local node_size = use("options/node_size")
local refuse = use("lib/refusal").raise
local settings = use("settings")
local tres = use("lib/tres")

local per_gpu = {}

-- Whether this site gives a fraction its shards per task (see submit/task_per_gpu.lua). The planner needs no such
-- thing, since it names each GPU by a GRES type of its own, so that Slurm cannot split a fraction.
per_gpu.SHARDS_ARE_PER_TASK = settings.multiple_sharing and not settings.planner
local HAS_SEVERAL_GPUS = settings.planner or settings.multiple_sharing

-- The count and the model of the GPUs in a list, or nothing if it has none.
local function gpus_in(list)
    local item = tres.find(list, "gpu")
    if item then
        local model, count = tres.type_and_count(item)
        return count, model
    end
end

-- The fewest nodes that can hold `total` GPUs, if a node has at most `most` and each task needs `per_task` on one node.
local function spread(job, counts, total, per_task, most)
    local least, groups, each = counts.min_nodes or 1, total / per_task, math.floor(most / per_task)
    local nodes = math.max(least, each > 0 and math.ceil(groups / each) or 1)
    if nodes == least or nodes > math.min(counts.tasks or nodes, job_fields.given(job.max_nodes) or nodes) then
        return least
    elseif groups % nodes ~= 0 then
        while each > 1 and groups % each ~= 0 do
            each = each - 1
        end
        refuse("these %s GPUs need %s nodes, and a fraction must have as many on each; add --nodes=%s, or ask for "
            .. "%s GPUs", total, nodes, math.ceil(groups / each), math.ceil(groups / nodes) * nodes * per_task)
    end
    return nodes
end

-- The number of nodes for `total` GPUs. Where the options leave it open, it is the fewest that can hold them.
local function choose_nodes(job, counts, total, each, per_task, largest)
    local least = counts.min_nodes or 1
    if counts.nodes and (counts.min_nodes or counts.tasks) then
        return counts.nodes
    elseif each then
        return math.max(least, math.ceil(total / each))
    elseif HAS_SEVERAL_GPUS then
        return spread(job, counts, total, per_task or 1, largest)
    elseif counts.nodes then
        return counts.nodes
    end
    local most = math.min(counts.tasks or math.huge, job_fields.given(job.max_nodes) or math.huge)
    return math.max(least, math.min(math.ceil(total / (per_task or 1)), most))
end

-- Sets the counts of nodes and tasks that --gpus, --gpus-per-task and --ntasks-per-gpu imply. Without a `scope` (see
-- place/job_scope.lua), any node of the cluster counts.
function per_gpu.settle_counts(job, per_node, scope)
    local total, job_model = gpus_in(job.tres_per_job)
    local per_task, task_model = gpus_in(job.tres_per_task)
    local tasks_per_gpu = job_fields.given16(job.ntasks_per_tres)
    if not (total or per_task or tasks_per_gpu) then
        return
    end
    local each = gpus_in(per_node)
    if total and per_task and per_task > 0 and not job_fields.given(job.num_tasks) then
        job.num_tasks = math.ceil(total / per_task)
    end
    local counts = job_fields.counts(job, scope and scope.nodes)
    local implied = counts.tasks and (per_task and counts.tasks * per_task
        or tasks_per_gpu and math.ceil(counts.tasks / tasks_per_gpu))
    local nodes = counts.nodes or counts.min_nodes or 1
    if (total or implied) and each ~= 0 and per_task ~= 0 then
        local kinds = scope and scope.kinds or settings.kinds
        local largest = node_size.gpus(kinds, node_size.mode(job, per_node), job_model or task_model)
        nodes = choose_nodes(job, counts, total or implied, each, per_task, largest)
    end
    job.min_nodes, job.max_nodes = nodes, nodes
    if counts.tasks and per_task and counts.tasks % nodes == 0 then
        job.ntasks_per_node = counts.tasks / nodes
    elseif tasks_per_gpu then
        if implied and not (total or each) then
            job.tres_per_job = tres.item("gpu", nil, implied).text
        end
        job.num_tasks = counts.tasks or tasks_per_gpu * (total or nodes * (each or 1))
        job.ntasks_per_node = math.ceil(job.num_tasks / nodes)
    end
end

-- Takes the GPU's item out of a list such as CpusPerTres, and returns its number.
local function take(job, field)
    local list = job[field]
    tres.check_length(list)
    local count = gpus_in(list)
    if count then
        job[field] = tres.without(list, "gpu")
    end
    return count
end

-- Refuses options per GPU in a heterogeneous job. Its steps would inherit them, and client/restart_srun.lua cannot take
-- them out of a heterogeneous step.
function per_gpu.check_component(job)
    if job_fields.is_component(job) and (gpus_in(job.cpus_per_tres) or gpus_in(job.mem_per_tres)
        or gpus_in(job.tres_per_task) or job_fields.given16(job.ntasks_per_tres) or job.tres_bind) then
        refuse("a heterogeneous job's fraction cannot have options per GPU, --gpus-per-task or --gpu-bind; use "
            .. "--gpus-per-node, --ntasks-per-node, --cpus-per-task and --mem")
    end
end

-- Gives each of `nodes` nodes the CPUs and memory for its `gpus` GPUs. `partition` picks the site's defaults.
function per_gpu.apply(job, gpus, nodes, partition)
    local own, general = settings.partition_defaults[partition or ""] or {}, settings.gpu_defaults
    local has_cpus = job_fields.given16(job.cpus_per_task) or job_fields.given16(job.ntasks_per_tres)
    local cpus = take(job, "cpus_per_tres") or (not has_cpus and (own.cpus or general.cpus))
    local has_memory = job.min_mem_per_node or job.min_mem_per_cpu
    local mib = take(job, "mem_per_tres") or (not has_memory and (own.mib or general.mib))
    if cpus and cpus * gpus >= job_fields.NO_VAL16 then
        refuse("%s CPUs for each GPU are more than any node has; ask for fewer", cpus)
    elseif cpus then
        -- For a job with GRES, Slurm allocates by the CPUs per task alone.
        local tasks = job_fields.given16(job.ntasks_per_node)
            or math.ceil((job_fields.given(job.num_tasks) or 1) / nodes)
        job.cpus_per_task = math.ceil(cpus * gpus / tasks)
        job.pn_min_cpus = math.max(job_fields.given16(job.pn_min_cpus) or 0, job.cpus_per_task * tasks)
        job.min_cpus = math.max(job_fields.given(job.min_cpus) or 0, job.cpus_per_task * tasks * nodes)
    end
    if mib then
        job.min_mem_per_node = mib * gpus
    end
    local binding = job.tres_bind or ""
    tres.check_length(binding)
    conflicts.check_binding(binding, gpus)
    if binding:find("gpu", 1, true) then
        job.tres_bind = ""
    end
    if job_fields.given16(job.ntasks_per_tres) then
        job.ntasks_per_tres = job_fields.NO_VAL16
    end
end

return per_gpu
