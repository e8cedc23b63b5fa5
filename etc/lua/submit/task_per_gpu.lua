-- At a site with `several_gpus`, shapes a job so that each part of its fraction lies on one GPU.
--
-- Slurm puts a job's shards per node on a single GPU. MULTIPLE_SHARING_GRES_PJ lifts that, but also lets Slurm piece
-- the shards together from whatever is free on several GPUs. Only one task's shards then stay together, so Slurm must
-- see exactly one task for each GPU. client/step_tasks.lua undoes this for the job's steps.
local use = ...
local job_fields = use("lib/job_fields")
local per_gpu = use("options/per_gpu")
local refusal = use("lib/refusal")
local settings = use("settings")
local tres = use("lib/tres")

local refuse = refusal.raise
local task_per_gpu = {}

-- Refuses a fraction of several GPUs on one node where the site cannot give one.
function task_per_gpu.check(fraction)
    local said = fraction.said.gpus
    if fraction.gpus == 1 or settings.planner then
        return
    elseif not slurm.GRES_ONE_TASK_PER_SHARING then
        refuse("%s: fractions of several GPUs on one node need Slurm 23.11 or later; use one GPU on each of "
            .. "several nodes (--nodes), or whole GPUs", said)
    elseif not per_gpu.SHARDS_ARE_PER_TASK then
        refuse("%s: fractions of several GPUs on one node are off here; use one GPU on each of several nodes "
            .. "(--nodes), or ask your administrator to set `several_gpus: true` in fraction.yaml", said)
    end
end

-- The value of SLURM_TASKS_PER_NODE, such as "3(x2),2".
local function tasks_per_node(tasks, nodes)
    local runs, most = {}, math.ceil(tasks / nodes)
    local fuller = tasks - (most - 1) * nodes
    for _, run in ipairs({{most, fuller}, {most - 1, nodes - fuller}}) do
        if run[2] > 0 then
            runs[#runs + 1] = string.format(run[2] > 1 and "%.0f(x%.0f)" or "%.0f", run[1], run[2])
        end
    end
    return table.concat(runs, ",")
end

-- Stores the counts that the user asked for in SLURM_FRACTION_TASKS. In the batch script the TaskProlog exports them,
-- over those that Slurm derives from the rewritten job, and unsets each name that has no value. If the shards stayed in
-- SLURM_TRES_PER_TASK, they would also reach any allocation that the script makes.
local function keep_variables(job, tasks, nodes, gpus)
    local variables, is_regrouped = {}, tasks ~= gpus * nodes
    local function keep(name, number)
        variables[#variables + 1] = number and string.format("%s=%.0f", name, number) or name
    end
    local cpus = job_fields.given16(job.cpus_per_task)
    if not (job_fields.given(job.num_tasks) or job_fields.given16(job.ntasks_per_node)) then
        -- With SLURM_NTASKS, srun would no longer count its tasks by --ntasks-per-node or --cpus-per-task.
        keep("SLURM_NTASKS", tonumber(job.environment.SLURM_NTASKS or ""))
        keep("SLURM_NPROCS", tonumber(job.environment.SLURM_NPROCS or ""))
        keep("SLURM_FRACTION_CPUS", (cpus or 1) % gpus ~= 0 and (cpus or 1))
    elseif is_regrouped then
        keep("SLURM_NTASKS", tasks)
        keep("SLURM_NPROCS", tasks)
    end
    if is_regrouped then
        variables[#variables + 1] = "SLURM_TASKS_PER_NODE=" .. tasks_per_node(tasks, nodes)
    end
    variables[#variables + 1] = "SLURM_TRES_PER_TASK=" .. tres.without(job.tres_per_task, "shard")
    if is_regrouped and cpus and job.environment.SLURM_CPUS_PER_TASK then
        keep("SLURM_CPUS_PER_TASK", cpus)
    end
    job.environment.SLURM_FRACTION_TASKS = table.concat(variables, " ")
    -- If a step ran sbatch, the job inherits this variable, and the TaskProlog would take its script for a step.
    if job.environment.SLURM_STEP_ID then
        job.environment.SLURM_STEP_ID = ""
    end
end

-- Shares the CPUs of a node's tasks among one task for each GPU.
local function regroup_cpus(job, gpus, per_node, nodes, per_task_items)
    local cpus = math.ceil(per_node * (job_fields.given16(job.cpus_per_task) or 1) / gpus)
    if gpus * cpus >= job_fields.NO_VAL16 then
        refuse("%s tasks on one node are more than any node can run; ask for fewer, or add --nodes", per_node)
    end
    job.cpus_per_task = cpus
    job.pn_min_cpus = math.max(job_fields.given16(job.pn_min_cpus) or 0, gpus * cpus)
    job.min_cpus = nodes * gpus * cpus
    for index, item in ipairs(per_task_items) do
        if item.name == "cpu" then
            per_task_items[index] = {text = string.format("cpu=%.0f", cpus)}
        end
    end
end

-- Rewrites the job's counts and adds its shards per task to `rest` (see new_job.lua). Returns notes for the user.
function task_per_gpu.apply(job, fraction, rest, counts)
    local gpus, nodes = fraction.gpus, counts.nodes or counts.min_nodes or 1
    local tasks = counts.tasks or nodes * counts.per_node
    local is_batch = job.script ~= nil and not job_fields.is_component(job)
    local notes = {}
    if job.script then
        keep_variables(job, tasks, nodes, gpus)
    end
    if fraction.from_srun and gpus > 1 and #rest.tres_per_node > 0 then
        refuse("srun would give its tasks %s and no GPU; use sbatch or salloc", rest.tres_per_node[1].bare)
    end
    if tasks ~= gpus * nodes then
        -- Up to Slurm 24.11, an srun outside a job starts its own count of tasks. Later releases make it adopt the
        -- job's shards per task.
        if not (is_batch or (fraction.from_srun and gpus == 1 and settings.release <= 2411)) then
            refuse("at this site, an interactive or heterogeneous fraction needs one task for each GPU; use sbatch, "
                .. "or --nodes=%s --ntasks-per-node=%s with --cpus-per-task, and no --ntasks", nodes, gpus)
        end
        regroup_cpus(job, gpus, math.ceil(tasks / nodes), nodes, rest.tres_per_task)
        notes[1] = refusal.message("Slurm will list this job with one task for each GPU, %s in all, on --nodes=%s; "
            .. "srun in it still starts %s", gpus * nodes, nodes, tasks)
    end
    if (counts.max_nodes or nodes) > nodes then
        notes[#notes + 1] = refusal.message("at this site a fraction has a fixed number of nodes, here %s; "
            .. "for another, give --nodes without a range", nodes)
    end
    job.min_nodes, job.max_nodes = nodes, nodes
    job.num_tasks, job.ntasks_per_node = gpus * nodes, gpus
    table.insert(rest.tres_per_task, tres.item("shard", fraction.gres_type, fraction.shards))
    if gpus > 1 then
        job_fields.set_flag(job, slurm.GRES_ONE_TASK_PER_SHARING, true)
        job_fields.set_flag(job, slurm.GRES_MULT_TASKS_PER_SHARING, false)
    end
    return notes
end

-- A job with no fraction that was submitted from a fraction inherits its shards per task, and each of its steps would
-- ask for them.
function task_per_gpu.drop_inherited(job)
    local inherited = per_gpu.SHARDS_ARE_PER_TASK and job.script and job.environment.SLURM_TRES_PER_TASK
    if inherited and tres.has_fraction(inherited) then
        job.environment.SLURM_TRES_PER_TASK = tres.without(inherited, "shard")
    end
end

return task_per_gpu
