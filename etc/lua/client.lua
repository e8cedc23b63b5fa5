-- What must happen in sbatch, salloc and srun, because steps never pass through job_submit.
local use = ...
local carrier = use("carrier")
local cli_options = use("cli_options")
local options = use("options")
local refusal = use("refusal")
local request = use("request")
local settings = use("settings")
local several_gpus = use("several_gpus")
local step = use("step")
local tres = use("tres")
local typos = use("typos")
local whole_gpu = use("whole_gpu")

-- One shard gives a step its job's GPU, and lets steps run side by side.
local STAND_IN = "shard:1"
local given = cli_options.given

-- Move --gpus and --gpus-per-node into --gres: the job's steps would inherit them, and ask for whole GPUs.
local function fold_gpu_options(cli, items)
    for _, entry in ipairs(options.INSTEAD) do
        if given(cli, entry[1]) then
            options.refuse(entry[1])
        end
    end
    local nodes = cli_options.node_count(cli)
    for _, name in ipairs({"gpus-per-node", "gpus"}) do
        for _, part in ipairs(tres.split(given(cli, name))) do
            local item = tres.parse("gpu:" .. part.bare)
            item = name == "gpus" and options.spread_gpus(item, nodes) or item
            item.field = name
            options.add(items, item)
            cli[name] = ""
            -- Several tasks could spread the job, and so take more GPUs than it asked for in all.
            if name == "gpus" and not given(cli, "nodes") then
                cli.nodes = string.format("%.0f", nodes)
            end
        end
    end
end

-- Whether the client's own check, which comes after ours, could refuse the items with no word of why. It takes
-- NAME:TYPE:COUNT with a whole count, and one name either with a type or without.
local function puzzles_slurm(items)
    local seen = {}
    for _, item in ipairs(items) do
        if tres.is_fraction(item) or item.name == "gpu" then
            local value = item.value
            if seen[item.name] or value == "" or (value:find("[:=]") and not value:find("^[%w_-]+:%d+[GM]?$")) then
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

local function filter_fraction(cli)
    local items, in_job = tres.split(cli.gres), step.job(cli)
    if in_job and settings.multiple_sharing then
        several_gpus.drop_inherited_shards(cli)
    end
    if in_job and only_shards(items) then
        return
    end
    if not in_job then
        options.check_specialized(tonumber(cli["core-spec"] or "") or tonumber(cli["thread-spec"] or ""))
        several_gpus.check_overcommit(cli)
    end
    if settings.planner and not in_job and given(cli, "deadline") then
        refusal.raise("--deadline cannot be combined with a fraction that waits for the planner; drop it")
    end
    -- scrontab does not show what job_submit says.
    options.check_cron(cli.type == "scrontab")
    -- Once --gpus-per-node has been seen, 26.05 refuses a --gres with any name that starts with "gpu".
    local is_carried = cli.type == "srun" or given(cli, "gpus-per-node")
    fold_gpu_options(cli, items)
    if not (is_carried or puzzles_slurm(items)) then
        cli.gres = tres.join(items, "bare")
        return
    end
    local ours, plain = {}, {{}}
    for _, item in ipairs(items) do
        table.insert((tres.is_fraction(item) or item.name == "gpu") and ours or plain, item)
    end
    local wanted = request.parse(items)
    plain[1].bare = in_job and wanted.gpus > 1 and several_gpus.all_shards(cli, wanted) or STAND_IN
    cli.gres = tres.join(plain, "bare")
    if in_job then
        return step.notes(cli, wanted)
    end
    cli.comment = carrier.put(cli.comment, cli.type == "srun" and "srun" or "gres", tres.join(ours, "bare"))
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

local function filter(cli)
    -- A component of a heterogeneous job inherits the comment of the one before.
    local comment, key = carrier.take(cli.comment)
    if key then
        cli.comment = comment
    end
    if tres.has_fraction(cli.gres) then
        return filter_fraction(cli)
    end
    if step.job(cli) then
        step.check_gpus(cli)
        if several_gpus.IS_PER_TASK then
            several_gpus.inherit_shards(cli)
        end
    end
    if cli.type == "srun" and next(settings.retyped) then
        filter_whole_gpus(cli)
    end
end

-- Returns notes for the user.
return function(cli)
    local notes = typos(cli.gres)
    for _, note in ipairs(filter(cli) or {}) do
        notes[#notes + 1] = note
    end
    return notes
end
