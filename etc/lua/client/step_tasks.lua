-- At a site with `several_gpus`, submit/task_per_gpu.lua gives a job one task for each GPU, and its shards per task.
-- This file lets the job's steps have their tasks and shards as they would at any other site.
local use = ...
local cli_options = use("client/cli_options")
local command_line = use("client/command_line")
local running_job = use("client/running_job")
local settings = use("settings")
local tres = use("lib/tres")

local given = cli_options.given
local step_tasks = {}

-- A step inherits its job's shards per task, which allow only one task for each GPU.
function step_tasks.drop_inherited_shards(cli)
    local per_task = given(cli, "tres-per-task")
    if per_task and per_task == os.getenv("SLURM_TRES_PER_TASK") and tres.has_fraction(per_task) then
        cli["tres-per-task"] = tres.without(per_task, "shard")
    end
end

-- An srun with only --cpus-per-task fills the job's CPUs with tasks. Where those were rounded up to divide among the
-- GPUs, SLURM_FRACTION_CPUS has the number that the job asked for on each node.
function step_tasks.count_tasks(cli)
    local asked = tonumber(running_job.variable(cli, "SLURM_FRACTION_CPUS") or "")
    local cpus = asked and cli_options.number(cli, "cpus-per-task")
    if cpus and not (given(cli, "ntasks-per-node") or command_line.has_task_count(cli)) then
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

-- Asks slurmctld for the job's shards on a node if the environment cannot tell. In a heterogeneous job, the variables
-- describe only the first component. Before Slurm 25.05, the shell of an salloc has no variable for its shards. Such a
-- shell is known by its lack of SLURMD_NODENAME, which a batch script or a task has.
local function shards_from_slurmctld(cli, offset)
    local is_untold = os.getenv("SLURM_HET_SIZE") or (settings.release < 2505 and not os.getenv("SLURMD_NODENAME"))
    local held = is_untold and not given(cli, "gres") and running_job.fraction(cli, offset)
    return held and string.format("%.0f", held.shards * held.gpus)
end

-- Gives a step that names no GRES what it would inherit at any other site: all of the job's shards on the node.
function step_tasks.inherit_shards(cli, offset)
    local shards = running_job.variable(cli, "SLURM_SHARDS_ON_NODE") or shards_of_salloc(cli)
        or shards_from_slurmctld(cli, offset)
    if shards and not given(cli, "gres") then
        step_tasks.drop_inherited_shards(cli)
        if not tres.has_fraction(given(cli, "tres-per-task"), "gpu") then
            cli.gres = "shard:" .. shards
        end
    end
end

return step_tasks
