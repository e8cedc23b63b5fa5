-- What must happen in sbatch, salloc and srun, because steps never pass through job_submit.
local use = ...
local carrier = use("carrier")
local cli_options = use("cli_options")
local kept_output = use("kept_output")
local options = use("options")
local refusal = use("refusal")
local request = use("request")
local settings = use("settings")
local several_gpus = use("several_gpus")
local srun_options = use("srun_options")
local step = use("step")
local tres = use("tres")
local typos = use("typos")
local whole_gpu = use("whole_gpu")

-- For the client's own check, and for the one step of a job that srun submits.
local STAND_IN = "shard:1"
local LIMITS = "SLURM_FRACTION_STEP"
local given = cli_options.given

-- Whether the client's own check, which comes after ours, could refuse the items with no word of why. It takes
-- NAME:TYPE:COUNT with a whole count, and one name either with a type or without.
local function puzzles_slurm(items)
    local seen = {}
    for _, item in ipairs(items) do
        if tres.is_fraction(item) or item.name == "gpu" then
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

local function only_shards(items)
    for _, item in ipairs(items) do
        if tres.is_fraction(item) and item.name ~= "shard" then
            return false
        end
    end
    return true
end

-- Our items and those of the GPUs, and the others.
local function divide(items)
    local ours, others = {}, {}
    for _, item in ipairs(items) do
        table.insert((tres.is_fraction(item) or item.name == "gpu") and ours or others, item)
    end
    return ours, others
end

local function with_others(first, others)
    return #others > 0 and first .. "," .. tres.join(others, "bare") or first
end

-- The client gets to see a job of whole GPUs, so that it accepts their options and sets their variables.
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
    cli.comment = carrier.put(cli.comment, "beside", tres.join(fraction, "bare"))
end

local function filter_job(cli)
    options.check_specialized(tonumber(cli["core-spec"] or "") or tonumber(cli["thread-spec"] or ""))
    options.check({tres_freq = given(cli, "gpu-freq") and "gpu"})
    several_gpus.check_overcommit(cli)
    if settings.planner and given(cli, "deadline") then
        refusal.raise("--deadline cannot be combined with a fraction that waits for the planner; drop it")
    end
    -- scrontab does not show what job_submit says.
    options.check_cron(cli.type == "scrontab")
    local items = tres.split(cli.gres)
    if cli.type == "srun" and cli_options.name_gpus(cli) then
        local job
        items, job = srun_options.gather(cli)
        srun_options.replace(cli, job, tres.join(items, "bare"), request.parse(items).gpus)
    elseif cli_options.name_gpus(cli) then
        return send_beside_gpus(cli, items)
    elseif cli.type ~= "srun" and not puzzles_slurm(items) then
        cli.gres = tres.join(items, "bare")
        return
    end
    request.parse(items)
    local ours, others = divide(items)
    cli.gres = with_others(STAND_IN, others)
    cli.comment = carrier.put(cli.comment, cli.type == "srun" and "srun" or "gres", tres.join(ours, "bare"))
end

-- In an salloc, the job's shards have replaced its GPUs in SLURM_TRES_PER_TASK, and only their binding still tells.
local function gpus_per_task(cli)
    local count = (cli_options.as_job(cli).tres_per_task or ""):match("%d+$")
    if not count and tres.has_fraction(os.getenv("SLURM_TRES_PER_TASK")) then
        count = (given(cli, "tres-bind") or ""):match("gpu:per_task:(%d+)")
    end
    return tonumber(count or "")
end

-- The most tasks that a step puts on one of its `nodes` nodes.
local function tasks_on_node(cli, nodes)
    local most = cli_options.number(cli, "ntasks-per-node")
    if not several_gpus.has_task_count(cli) then
        return most or 1
    end
    local tasks = cli_options.number(cli, "ntasks") or 1
    return most and math.min(most, tasks - nodes + 1) or math.ceil(tasks / nodes)
end

-- The GPUs on each node that a step's options come to. Unlike a job's, they need not divide evenly.
local function gpus_of_step(cli, items)
    local nodes = cli_options.number(cli, "nodes") or 1
    nodes = math.min(nodes, cli_options.number(cli, "ntasks") or nodes)
    for _, item in ipairs(items) do
        if item.name == "gpu" then
            return select(2, tres.type_and_count(item)), true
        end
    end
    local each, total = cli_options.number(cli, "gpus-per-node"), cli_options.number(cli, "gpus")
    local per_task = gpus_per_task(cli)
    return per_task and per_task * tasks_on_node(cli, nodes) or each or (total and math.ceil(total / nodes)),
        total and given(cli, "gpus") ~= os.getenv("SLURM_GPUS") or each and not os.getenv("SLURM_GPUS_PER_NODE")
end

-- Scripts that were written for whole GPUs often repeat the request in their srun.
local function filter_step(cli, items, held)
    local ours, others = divide(items)
    local gpus, is_own_word = gpus_of_step(cli, ours)
    if is_own_word and (gpus or 0) > held.gpus then
        refusal.raise("this job has a fraction of %s GPU(s) on each node, so its steps cannot have %s; ask for fewer",
            held.gpus, gpus)
    end
    gpus = math.min(gpus or held.gpus, held.gpus)
    local shards, limits = held.shards, step.limits({})
    if tres.has_fraction(cli.gres) then
        local wanted = request.parse(items)
        shards, gpus = step.shards(wanted, held), wanted.gpus
        limits = step.limits(wanted)
        srun_options.export(cli, LIMITS, limits)
    end
    local gres = with_others(tres.bare("shard", nil, shards * gpus), others)
    gres = (gpus == 0 or cli.gres == "none") and "none" or gres
    if cli_options.name_gpus(cli) then
        local job = cli_options.as_job(cli)
        job.num_tasks = job.ntasks_per_tres and job.ntasks_per_tres * gpus * (job.min_nodes or 1)
        srun_options.replace(cli, job, gres, gpus, limits)
    end
    several_gpus.drop_inherited_shards(cli)
    cli.gres = gres
end

-- Slurm knows what to do with these, so their job is not looked up.
local function filter_shards(cli, items)
    for _, item in ipairs(items) do
        local _, count = tres.type_and_count(item)
        if item.name == "shard" and count then
            srun_options.export(cli, LIMITS, step.limits({size = {shards = count}}))
        end
    end
    if settings.multiple_sharing then
        several_gpus.drop_inherited_shards(cli)
    end
end

-- A step cannot name a model whose GPUs have other types now. It needs no type: its job has chosen.
local function filter_whole_gpus(cli)
    local model, changes, is_mixed = nil, {}, false
    local function strip(name, prefix)
        local items = tres.split(given(cli, name))
        for index, item in ipairs(items) do
            local gpu = tres.parse(prefix .. item.bare)
            local gres_type, count = tres.type_and_count(gpu)
            if whole_gpu.model_in(gpu.bare) and count and gres_type == (model or gres_type) then
                model, items[index] = gres_type, {bare = tres.bare("gpu", nil, count):sub(#prefix + 1)}
                changes[name] = items
            elseif gpu.name == "gpu" and gres_type then
                is_mixed = true
            end
        end
    end
    strip("gres", "")
    for _, name in ipairs(cli_options.GPU_COUNTS) do
        strip(name, "gpu:")
    end
    if model and not is_mixed then
        for name, items in pairs(changes) do
            cli[name] = tres.join(items, "bare")
        end
        if not step.job(cli) then
            cli.comment = carrier.put(cli.comment, "model", model)
        end
    end
end

-- An salloc for no fraction that was started inside a fraction hands that job's shards per task on to its steps.
local function has_shards_of_another_job(cli, offset)
    return several_gpus.IS_PER_TASK and tres.has_fraction(os.getenv("SLURM_TRES_PER_TASK"))
        and step.fraction(cli, offset) == false
end

local function filter(cli, offset)
    -- A component of a heterogeneous job inherits the comment of the one before.
    local comment, key = carrier.take(cli.comment)
    if key then
        cli.comment = comment
    end
    local items, has_fraction = tres.split(given(cli, "gres")), tres.has_fraction(cli.gres)
    if not step.job(cli) and has_fraction then
        filter_job(cli)
        return kept_output.is_needed(cli, items) and kept_output.append(cli)
    elseif step.job(cli) then
        srun_options.forget_export(cli, LIMITS)
        several_gpus.count_tasks(cli)
        local is_slurms_own = has_fraction and only_shards(items)
        local needs_job = cli_options.name_gpus(cli) or (#divide(items) > 0 and not is_slurms_own)
        local held = needs_job and step.fraction(cli, offset)
        if held then
            return filter_step(cli, items, held)
        elseif needs_job and has_fraction then
            refusal.raise("job %s holds no fraction, so its steps cannot ask for one; drop srun's --gres",
                step.job(cli))
        elseif has_fraction then
            return filter_shards(cli, items)
        elseif has_shards_of_another_job(cli, offset) then
            several_gpus.drop_inherited_shards(cli)
        elseif several_gpus.IS_PER_TASK then
            several_gpus.inherit_shards(cli, offset)
        end
    end
    if cli.type == "srun" and next(settings.retyped) then
        filter_whole_gpus(cli)
    end
end

-- Returns notes for the user.
return function(cli, offset)
    local notes = typos(cli)
    filter(cli, offset)
    return notes
end
