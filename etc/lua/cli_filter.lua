-- The cli_filter plugin, which runs inside sbatch, salloc and srun. The cli_filter_entry.lua that `configure` writes
-- has Slurm call
--   dofile(DIR .. "/cli_filter.lua")(DIR, rules).pre_submit(options, offset)
-- `rules` may have the site's own `pre_submit`, and `knows_shards` if the site's script mentions shards. Modules are
-- loaded only when a job needs them, so that other jobs pay nothing and survive a damaged file.
return function(directory, rules)
    local use = dofile(directory .. "/lib/loader.lua")(directory)
    local guard = use("lib/guard")
    rules = rules or {}

    -- If the script came through a pipe, the text with which job_submit can check it (see submit/piped_script.lua).
    local unread

    local function show(options, offset)
        local shown, finish = options, nil
        local function work()
            shown, finish = use("client/shown_options")(options, rules.knows_shards)
        end
        if guard.mentions_fraction(options.gres) and not guard.run(work, true, slurm.log_error) then
            return slurm.ERROR
        end
        return {shown, offset}, finish
    end

    local function pre_submit(options, offset)
        local function work()
            local notes = use("client/filter")(options, offset or 0)
            if unread then
                use("client/earlier_gres").mark(options, unread)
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

    local chained = use("lib/chain")(rules.pre_submit, show, pre_submit)

    -- The values of several --gres options are merged first, since the site's rule must see the whole request.
    local function restore_and_filter(options, offset)
        local function work()
            if not use("client/running_job").id(options) then
                unread = use("client/earlier_gres").restore(options, offset or 0)
            end
        end
        unread = nil
        if guard.mentions_fraction(options.gres) and not guard.run(work, true, slurm.log_error) then
            return slurm.ERROR
        end
        return chained(options, offset)
    end

    return {pre_submit = restore_and_filter}
end
