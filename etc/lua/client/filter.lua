-- Handles the options of sbatch, salloc or srun, as those of a new fraction, of a step, or of a job with whole GPUs.
local use = ...
local cli_options = use("client/cli_options")
local comment_marks = use("request/comment_marks")
local job_request = use("client/job_request")
local kept_output = use("client/kept_output")
local running_job = use("client/running_job")
local settings = use("settings")
local step_request = use("client/step_request")
local tres = use("lib/tres")
local typos = use("client/typos")

local given = cli_options.given

-- Takes a retyped model (see place/retyped_gpus.lua) out of srun's options, since Slurm would refuse a step that names
-- it. A step needs no type, because its job has its GPUs already. A new job gets the model in a mark.
local function drop_retyped_model(cli)
    local model, changes, is_mixed = nil, {}, false
    local function strip(name, prefix)
        local items = tres.split(given(cli, name))
        for index, item in ipairs(items) do
            local gpu = tres.parse(prefix .. item.bare)
            local gres_type, count = tres.type_and_count(gpu)
            if gpu.name == "gpu" and settings.retyped[gres_type] and count and gres_type == (model or gres_type) then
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
        if not running_job.id(cli) then
            cli.comment = comment_marks.put(cli.comment, "model", model)
        end
    end
end

local function filter(cli, offset)
    -- A component of a heterogeneous job inherits the comment of the one before.
    local comment, key = comment_marks.take(cli.comment)
    if key then
        cli.comment = comment
    end
    if running_job.id(cli) then
        if step_request(cli, offset) then
            return
        end
    elseif tres.has_fraction(cli.gres) then
        local items = tres.split(given(cli, "gres"))
        job_request(cli)
        if kept_output.is_needed(cli, items) then
            kept_output.append(cli)
        end
        return
    end
    if cli.type == "srun" and next(settings.retyped) then
        drop_retyped_model(cli)
    end
end

-- Returns notes for the user.
return function(cli, offset)
    local notes = typos(cli)
    filter(cli, offset)
    return notes
end
