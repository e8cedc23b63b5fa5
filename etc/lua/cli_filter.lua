-- The cli_filter plugin. Slurm's own cli_filter.lua calls
--   dofile(DIR .. "/cli_filter.lua")(DIR).pre_submit(options, offset)
return function(directory)
    local use = dofile(directory .. "/modules.lua")(directory)
    local guard = use("guard")

    local plugin = {}

    function plugin.pre_submit(options)
        local function work()
            return use("client")(options)
        end
        local is_fraction = guard.mentions_fraction(options.gres)
        if (options.gres or "") == "" and options.type ~= "srun" then
            return slurm.SUCCESS
        end
        return guard.run(work, is_fraction, slurm.log_error, slurm.log_info) and slurm.SUCCESS or slurm.ERROR
    end

    return plugin
end
