-- Prepares the options of a new fractional job, so that sbatch, salloc or srun accepts them and job_submit gets the
-- whole request.
local use = ...
local cli_options = use("client/cli_options")
local comment_marks = use("request/comment_marks")
local conflicts = use("options/conflicts")
local parser = use("request/parser")
local per_gpu = use("options/per_gpu")
local refuse = use("lib/refusal").raise
local settings = use("settings")
local srun_options = use("client/srun_options")
local tres = use("lib/tres")

local given = cli_options.given

-- What --gres holds while the real request is in a mark. It passes the client's own check, and is what the one step of
-- a job that srun submits asks for.
local STAND_IN = "shard:1"

-- job_submit cannot see --overcommit, and would turn each task into a CPU when it regroups them.
local function check_overcommit(cli)
    local has_tasks = (given(cli, "ntasks") or "1") ~= "1" or (given(cli, "ntasks-per-node") or "1") ~= "1"
    if per_gpu.SHARDS_ARE_PER_TASK and has_tasks and given(cli, "overcommit") then
        refuse("at this site, a fraction's tasks cannot be overcommitted at submission; ask for the CPUs with "
            .. "--cpus-per-task, and give --overcommit and --ntasks to srun in the job")
    end
end

-- Whether the client's own check of --gres, which comes after ours, could refuse the items without saying why. It
-- accepts only NAME:TYPE:COUNT with a whole count, and one name either with a type or without.
local function is_unreadable_to_slurm(items)
    local seen = {}
    for _, item in ipairs(items) do
        if tres.is_gpu_or_fraction(item) then
            local value = item.value
            -- Without the idle guard, GresTypes lacks this name.
            if item.name == "gpu_idle" and settings.max_idle_hours == 0 then
                return true
            elseif seen[item.name] or value == "" or (value:find("[:=]") and not value:find("^[%w_-]+:%d+[GM]?$")) then
                return true
            end
            seen[item.name] = true
        end
    end
    return false
end

-- Moves the fraction into a mark. The client then sees a job of whole GPUs, so that it accepts their options and sets
-- their variables.
local function send_beside_gpus(cli, items)
    local fraction, rest, has_count = {}, {}, given(cli, "ntasks-per-gpu") and (given(cli, "ntasks") or "1") ~= "1"
    for _, item in ipairs(items) do
        has_count = has_count or item.name == "gpu"
        table.insert(tres.is_fraction(item) and fraction or rest, item)
    end
    local job = cli_options.as_job(cli)
    if not (has_count or job.gpus_per_node or job.tres_per_job or job.tres_per_task or job.tres_per_socket) then
        rest[#rest + 1] = {bare = "gpu:1"}
    end
    cli.gres = #rest > 0 and tres.join(rest, "bare") or "none"
    cli.comment = comment_marks.put(cli.comment, "beside", tres.join(fraction, "bare"))
end

return function(cli)
    conflicts.check_specialized(tonumber(cli["core-spec"] or "") or tonumber(cli["thread-spec"] or ""))
    conflicts.check({tres_freq = given(cli, "gpu-freq") and "gpu"})
    check_overcommit(cli)
    if settings.planner and given(cli, "deadline") then
        refuse("--deadline cannot be combined with a fraction that waits for the planner; drop it")
    end
    -- scrontab does not show job_submit's messages, so the refusal is made here too.
    conflicts.check_cron(cli.type == "scrontab")
    local items = tres.split(cli.gres)
    if cli.type == "srun" and cli_options.name_gpus(cli) then
        local job
        items, job = srun_options.gather(cli)
        srun_options.replace(cli, job, tres.join(items, "bare"), parser.parse(items).gpus)
    elseif cli_options.name_gpus(cli) then
        return send_beside_gpus(cli, items)
    elseif cli.type ~= "srun" and not is_unreadable_to_slurm(items) then
        cli.gres = tres.join(items, "bare")
        return
    end
    parser.parse(items)
    local ours, others = cli_options.divide_gres(items)
    cli.gres = cli_options.join_gres(STAND_IN, others)
    cli.comment = comment_marks.put(cli.comment, cli.type == "srun" and "srun" or "gres", tres.join(ours, "bare"))
end
