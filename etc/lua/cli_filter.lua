-- The cli_filter plugin. Slurm's own cli_filter.lua calls
--   dofile(DIR .. "/cli_filter.lua")(DIR, rules).pre_submit(options, offset)
-- `rules` may have the site's own `pre_submit`, and `knows_shards` if that speaks of shards.
return function(directory, rules)
    local use = dofile(directory .. "/modules.lua")(directory)
    local guard = use("guard")
    rules = rules or {}

    -- What job_submit is to be told of a script that the client cannot read.
    local unread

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
            local notes = use("client")(options, offset or 0)
            if unread then
                use("earlier_gres").mark(options, unread)
            end
            return notes
        end
        local is_fraction = guard.mentions_fraction(options.gres)
        -- A component of a heterogeneous job can inherit a request in its comment, which must be taken out.
        local is_plain = (options.gres or "") == "" and not (options.comment or ""):find("slurm-fraction(", 1, true)
        if is_plain and not (options.gpus or ""):find(".", 1, true) and options.type ~= "srun" then
            return slurm.SUCCESS
        end
        return guard.run(work, is_fraction, slurm.log_error, slurm.log_info) and slurm.SUCCESS or slurm.ERROR
    end

    local chained = dofile(directory .. "/chain.lua")(rules.pre_submit, show, pre_submit)

    -- The site's rule must see the whole request, so it is put together first.
    local function restore_and_filter(options, offset)
        local function work()
            unread = not use("step").job(options) and use("earlier_gres").restore(options, offset or 0)
        end
        unread = nil
        if guard.mentions_fraction(options.gres) and not guard.run(work, true, slurm.log_error) then
            return slurm.ERROR
        end
        return chained(options, offset)
    end

    return {pre_submit = restore_and_filter}
end
