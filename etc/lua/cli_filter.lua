-- The cli_filter plugin. Slurm's own cli_filter.lua calls
--   dofile(DIR .. "/cli_filter.lua")(DIR, rules).pre_submit(options, offset)
-- `rules` may have the site's own `pre_submit`, and `knows_shards` if that speaks of shards.
return function(directory, rules)
    local use = dofile(directory .. "/modules.lua")(directory)
    local guard = use("guard")
    rules = rules or {}

    local function show(options, offset)
        local shown, finish = options, nil
        local function work()
            shown, finish = use("view").options(options, rules.knows_shards)
        end
        if guard.mentions_fraction(options.gres) and not guard.run(work, true, slurm.log_error) then
            return slurm.ERROR
        end
        return {shown, offset}, finish
    end

    local function pre_submit(options, offset)
        local function work()
            return use("client")(options, offset or 0)
        end
        local is_fraction = guard.mentions_fraction(options.gres)
        if (options.gres or "") == "" and not (options.gpus or ""):find(".", 1, true) and options.type ~= "srun" then
            return slurm.SUCCESS
        end
        return guard.run(work, is_fraction, slurm.log_error, slurm.log_info) and slurm.SUCCESS or slurm.ERROR
    end

    return {pre_submit = dofile(directory .. "/chain.lua")(rules.pre_submit, show, pre_submit)}
end
