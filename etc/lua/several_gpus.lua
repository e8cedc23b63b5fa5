-- Sites with `several_gpus`: the job, and its steps, are shaped so that each part of a fraction lies on one GPU.
--
-- Shards per node reach only one GPU. MULTIPLE_SHARING_GRES_PJ reaches several, and at the same
-- time lets Slurm piece a node's shards together from scraps. Only a task's shards then stay together, so
-- Slurm must see exactly one task for each GPU.
local use = ...
local cli_options = use("cli_options")
local refusal = use("refusal")
local rerun = use("rerun")
local settings = use("settings")
local shape = use("shape")
local step = use("step")
local tres = use("tres")

local given, refuse = cli_options.given, refusal.raise
local several_gpus = {}

-- The planner names each GPU by a type of its own, which cannot be split.
local IS_PER_TASK = settings.multiple_sharing and not settings.planner
several_gpus.IS_PER_TASK = IS_PER_TASK

function several_gpus.check(fraction)
    local said = fraction.said.gpus
    if fraction.gpus == 1 or settings.planner then
        return
    elseif not slurm.GRES_ONE_TASK_PER_SHARING then
        refuse("%s: fractions of several GPUs on one node need Slurm 23.11 or later; use one GPU on each of "
            .. "several nodes (--nodes), or whole GPUs", said)
    elseif not IS_PER_TASK then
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

-- The TaskProlog exports these in the batch script, over what Slurm derives from the rewritten job, and unsets a name
-- that has no value. Left in SLURM_TRES_PER_TASK, the shards would also reach any allocation that the script makes.
local function keep_variables(job, tasks, nodes, gpus)
    local variables, is_regrouped = {}, tasks ~= gpus * nodes
    local function keep(name, number)
        variables[#variables + 1] = number and string.format("%s=%.0f", name, number) or name
    end
    local cpus = shape.given16(job.cpus_per_task)
    if not (shape.given(job.num_tasks) or shape.given16(job.ntasks_per_node)) then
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
    -- Inherited from a step that ran sbatch, it would make the TaskProlog take the script for a step.
    if job.environment.SLURM_STEP_ID then
        job.environment.SLURM_STEP_ID = ""
    end
end

-- Share the CPUs of a node's tasks among one task for each GPU.
local function regroup_cpus(job, gpus, per_node, nodes, per_task_items)
    local cpus = math.ceil(per_node * (shape.given16(job.cpus_per_task) or 1) / gpus)
    if gpus * cpus >= shape.NO_VAL16 then
        refuse("%s tasks on one node are more than any node can run; ask for fewer, or add --nodes", per_node)
    end
    job.cpus_per_task = cpus
    job.pn_min_cpus = math.max(shape.given16(job.pn_min_cpus) or 0, gpus * cpus)
    job.min_cpus = nodes * gpus * cpus
    for index, item in ipairs(per_task_items) do
        if item.name == "cpu" then
            per_task_items[index] = {text = string.format("cpu=%.0f", cpus)}
        end
    end
end

-- `rest` holds the items of each field that are not ours. Returns notes for the user.
function several_gpus.one_task_per_gpu(job, fraction, rest, counts)
    local gpus, nodes = fraction.gpus, counts.nodes or counts.min_nodes or 1
    local tasks = counts.tasks or nodes * counts.per_node
    local is_batch = job.script ~= nil and not shape.is_component(job)
    local notes = {}
    if job.script then
        keep_variables(job, tasks, nodes, gpus)
    end
    if fraction.from_srun and gpus > 1 and #rest.tres_per_node > 0 then
        refuse("srun would give its tasks %s and no GPU; use sbatch or salloc", rest.tres_per_node[1].bare)
    end
    if tasks ~= gpus * nodes then
        -- A direct srun starts its own count of tasks, until later releases make it adopt the job's shards per task.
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
        shape.set_flag(job, slurm.GRES_ONE_TASK_PER_SHARING, true)
        shape.set_flag(job, slurm.GRES_MULT_TASKS_PER_SHARING, false)
    end
    return notes
end

-- A job with no fraction that was submitted from one inherits its shards per task, and every srun would ask for them.
function several_gpus.drop_inherited(job)
    local inherited = IS_PER_TASK and job.script and job.environment.SLURM_TRES_PER_TASK
    if inherited and tres.has_fraction(inherited) then
        job.environment.SLURM_TRES_PER_TASK = tres.without(inherited, "shard")
    end
end

-- job_submit cannot see --overcommit, and would turn each task into a CPU when it regroups them.
function several_gpus.check_overcommit(cli)
    local has_tasks = (given(cli, "ntasks") or "1") ~= "1" or (given(cli, "ntasks-per-node") or "1") ~= "1"
    if IS_PER_TASK and has_tasks and given(cli, "overcommit") then
        refuse("at this site, a fraction's tasks cannot be overcommitted at submission; ask for the CPUs with "
            .. "--cpus-per-task, and give --overcommit and --ntasks to srun in the job")
    end
end

-- A step inherits its job's shards per task, which allow only one task for each GPU.
function several_gpus.drop_inherited_shards(cli)
    local per_task = given(cli, "tres-per-task")
    if per_task and per_task == os.getenv("SLURM_TRES_PER_TASK") and tres.has_fraction(per_task) then
        cli["tres-per-task"] = tres.without(per_task, "shard")
    end
end

-- Whether srun was given a number of tasks. Its options do not tell one task from the default.
function several_gpus.has_task_count(cli)
    return (given(cli, "ntasks") or "1") ~= "1" or os.getenv("SLURM_NTASKS") or os.getenv("SLURM_NPROCS")
        or rerun.is_typed(cli, "ntasks") or rerun.is_typed(cli, "n")
end

-- An srun with only --cpus-per-task fills the job's CPUs with tasks. Where those were rounded up to divide among the
-- GPUs, SLURM_FRACTION_CPUS has the number that the job asked for on each node.
function several_gpus.count_tasks(cli)
    local asked = tonumber(step.job_variable(cli, "SLURM_FRACTION_CPUS") or "")
    local cpus = asked and cli_options.number(cli, "cpus-per-task")
    if cpus and not (given(cli, "ntasks-per-node") or several_gpus.has_task_count(cli)) then
        local nodes = cli_options.number(cli, "nodes") or 1
        cli.ntasks = string.format("%.0f", nodes * math.max(1, math.floor(asked / cpus)))
    end
end

-- The shell of an salloc has no SLURM_SHARDS_ON_NODE, but it has the shards of each task, and a task for each GPU.
local function shards_of_salloc(cli)
    if given(cli, "jobid") and cli.jobid ~= os.getenv("SLURM_JOB_ID") or os.getenv("SLURM_HET_SIZE") then
        return nil
    end
    local gpus = tonumber((os.getenv("SLURM_TASKS_PER_NODE") or ""):match("^%d+") or "")
    for _, item in ipairs(tres.split(os.getenv("SLURM_TRES_PER_TASK"))) do
        local _, count = tres.type_and_count(item)
        if item.name == "shard" and count and gpus then
            return string.format("%.0f", count * gpus)
        end
    end
end

-- In a heterogeneous job, the variables describe only the first component. Before Slurm 25.05, the shell of an salloc
-- has none for its shards; unlike a batch script or a task, it has no SLURMD_NODENAME either.
local function shards_from_slurmctld(cli, offset)
    local is_untold = os.getenv("SLURM_HET_SIZE") or (settings.release < 2505 and not os.getenv("SLURMD_NODENAME"))
    local held = is_untold and not given(cli, "gres") and step.fraction(cli, offset)
    return held and string.format("%.0f", held.shards * held.gpus)
end

-- Give a step that names no GRES what it would inherit at any other site: all of the node's shards.
function several_gpus.inherit_shards(cli, offset)
    local shards = step.job_variable(cli, "SLURM_SHARDS_ON_NODE") or shards_of_salloc(cli)
        or shards_from_slurmctld(cli, offset)
    if shards and not given(cli, "gres") then
        several_gpus.drop_inherited_shards(cli)
        if not tres.has_fraction(given(cli, "tres-per-task"), "gpu") then
            cli.gres = "shard:" .. shards
        end
    end
end

return several_gpus
