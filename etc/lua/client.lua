-- What must happen in sbatch, salloc and srun, because steps never pass through job_submit.
local use = ...
local carrier = use("carrier")
local options = use("options")
local refusal = use("refusal")
local request = use("request")
local settings = use("settings")
local sizes = use("sizes")
local tres = use("tres")
local whole_gpu = use("whole_gpu")

-- One shard gives a step its job's GPU, and lets steps run side by side.
local STAND_IN = "shard:1"
local GPU_COUNTS = {"gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"}
-- How Slurm shows an option that was not given.
local UNSET = {
    [""] = true, ["0"] = true, ["1-0"] = true, ["-2"] = true, ["4294967294"] = true,
    unset = true, Unknown = true, None = true,
}

local function given(cli, name)
    local value = cli[name]
    return value and not UNSET[value] and value or nil
end

-- The id of the job that this srun is a step of, or else false or nil.
local function job_of_step(cli)
    return cli.type == "srun" and (given(cli, "jobid") or os.getenv("SLURM_JOB_ID") or os.getenv("SLURM_JOBID"))
end

-- A variable of the step's job, if that is a fraction. After --jobid or an salloc, and in a heterogeneous job,
-- the variables may describe another.
local function job_variable(cli, name)
    local is_own = job_of_step(cli) == os.getenv("SLURM_FRACTION_JOB_ID") and not os.getenv("SLURM_HET_SIZE")
    return is_own and os.getenv(name) or nil
end

local function node_count(cli)
    local least, most = (given(cli, "nodes") or "1"):match("^(%d+)%-?(%d*)$")
    return (most == "" or most == least) and tonumber(least) or nil
end

-- Move --gpus and --gpus-per-node into --gres: the job's steps would inherit them, and ask for whole GPUs.
local function fold_gpu_options(cli, items)
    for _, entry in ipairs(options.INSTEAD) do
        if given(cli, entry[1]) then
            options.refuse(entry[1])
        end
    end
    for _, name in ipairs({"gpus-per-node", "gpus"}) do
        for _, part in ipairs(tres.split(given(cli, name))) do
            local item = tres.parse("gpu:" .. part.bare)
            item = name == "gpus" and options.spread_gpus(item, node_count(cli)) or item
            item.field = name
            options.add(items, item)
            cli[name] = ""
            -- Several tasks could spread the job, and so take more GPUs than it asked for in all.
            if name == "gpus" and not given(cli, "nodes") then
                cli.nodes = "1"
            end
        end
    end
end

-- Limits belong to the job, so a step that names a size must be told what it really gets.
local function step_notes(cli, wanted)
    local limit = tonumber(job_variable(cli, "SLURM_FRACTION_LIMIT_MIB") or "")
    local own = tonumber(job_variable(cli, "SLURM_FRACTION_REQUEST_MIB") or "")
    local mode = job_variable(cli, "SLURM_FRACTION_MODE")
    if mode and wanted.said.mode and wanted.mode ~= mode then
        refusal.raise("%s: this job runs in mode:%s, and so do its steps; drop the mode", wanted.said.mode, mode)
    elseif not (limit and wanted.size.mib) then
        return
    end
    local mib = sizes.in_shards(wanted.size) * settings.shard_mib
    if mib > limit then
        refusal.raise("%s: this job has only %s; ask for no more, or submit a larger job", wanted.said.size,
            sizes.format(limit))
    elseif mib ~= own then
        return {refusal.message("%s: a step has no limit of its own, and shares the job's %s", wanted.said.size,
            sizes.format(limit))}
    end
end

-- A step inherits its job's shards per task (see layout.lua), which allow only one task for each GPU.
local function drop_inherited_shards(cli)
    local per_task = given(cli, "tres-per-task")
    if per_task and per_task == os.getenv("SLURM_TRES_PER_TASK") and tres.has_fraction(per_task) then
        local kept = {}
        for _, item in ipairs(tres.split(per_task)) do
            kept[#kept + 1] = item.name ~= "shard" and item or nil
        end
        cli["tres-per-task"] = tres.join(kept)
    end
end

-- Give a step that names no GRES what it would inherit at any other site: all of the node's shards.
local function filter_plain_step(cli)
    local shards = job_variable(cli, "SLURM_SHARDS_ON_NODE")
    if shards and not given(cli, "gres") then
        drop_inherited_shards(cli)
        if not tres.has_fraction(given(cli, "tres-per-task"), "gpu") then
            cli.gres = "shard:" .. shards
        end
    end
end

-- Slurm fills a step's shards GPU by GPU, so to reach every GPU it must ask for all.
local function step_shards(cli, wanted)
    if wanted.gpus == 1 then
        return STAND_IN
    end
    local shards = job_variable(cli, "SLURM_SHARDS_ON_NODE")
    if not shards and wanted.size.share then
        refusal.raise("%s: a step on several GPUs needs the job's size; give it with %s", wanted.said.size,
            settings.memory_name)
    end
    return tres.bare("shard", nil, tonumber(shards or "") or wanted.gpus * sizes.in_shards(wanted.size))
end

local function only_shards(items)
    for _, item in ipairs(items) do
        if tres.is_fraction(item) and item.name ~= "shard" then
            return false
        end
    end
    return true
end

local function filter_fraction(cli)
    local items, in_job = tres.split(cli.gres), job_of_step(cli)
    if in_job and settings.multiple_sharing then
        drop_inherited_shards(cli)
    end
    if in_job and only_shards(items) then
        return
    end
    if settings.planner and not in_job and given(cli, "deadline") then
        refusal.raise("--deadline cannot be combined with a fraction that waits for the planner; drop it")
    end
    -- Once --gpus-per-node has been seen, 26.05 refuses a --gres with any name that starts with "gpu".
    local is_carried = cli.type == "srun" or given(cli, "gpus-per-node")
    fold_gpu_options(cli, items)
    if not is_carried then
        cli.gres = tres.join(items, "bare")
        return
    end
    local ours, plain = {}, {{}}
    for _, item in ipairs(items) do
        table.insert((tres.is_fraction(item) or item.name == "gpu") and ours or plain, item)
    end
    local wanted = request.parse(items)
    plain[1].bare = in_job and step_shards(cli, wanted) or STAND_IN
    cli.gres = tres.join(plain, "bare")
    if in_job then
        return step_notes(cli, wanted)
    end
    cli.comment = carrier.put(cli.comment, cli.type == "srun" and "srun" or "gres", tres.join(ours, "bare"))
end

-- Scripts that were written for whole GPUs often repeat the request in their srun.
local function check_step_gpus(cli)
    local names_gpu = tres.has_fraction(cli.gres, "gpu")
    for _, name in ipairs(GPU_COUNTS) do
        names_gpu = names_gpu or given(cli, name)
    end
    if names_gpu and job_variable(cli, "SLURM_FRACTION_LEVEL") then
        refusal.raise("this job has a fraction, so its steps cannot ask for whole GPUs; drop srun's GPU options")
    end
end

-- A step cannot name a model whose GPUs have other types now. It needs no type: its job has chosen.
local function filter_whole_gpus(cli)
    local model, changes, is_mixed = nil, {}, false
    local function strip(name, prefix)
        local items = tres.split(given(cli, name))
        for _, item in ipairs(items) do
            local gpu = tres.parse(prefix .. item.bare)
            local gres_type, count = tres.type_and_count(gpu)
            if whole_gpu.model_in(gpu.bare) and count and gres_type == (model or gres_type) then
                model, item.bare = gres_type, tres.bare("gpu", nil, count):sub(#prefix + 1)
                changes[name] = items
            elseif gpu.name == "gpu" and gres_type then
                is_mixed = true
            end
        end
    end
    strip("gres", "")
    for _, name in ipairs(GPU_COUNTS) do
        strip(name, "gpu:")
    end
    if model and not is_mixed then
        for name, items in pairs(changes) do
            cli[name] = tres.join(items, "bare")
        end
        if not job_of_step(cli) then
            cli.comment = carrier.put(cli.comment, "model", model)
        end
    end
end

return function(cli)
    -- A component of a heterogeneous job inherits the comment of the one before.
    local comment, key = carrier.take(cli.comment)
    if key then
        cli.comment = comment
    end
    if tres.has_fraction(cli.gres) then
        return filter_fraction(cli)
    end
    if job_of_step(cli) then
        check_step_gpus(cli)
        if settings.multiple_sharing and not settings.planner then
            filter_plain_step(cli)
        end
    end
    if cli.type == "srun" and next(settings.retyped) then
        filter_whole_gpus(cli)
    end
end
