-- Returns a function for Slurm that runs the site's rule and then ours, so that ours has the last word. Like guard.lua,
-- this file loads no other.
--
-- `show` takes Slurm's arguments. It returns the list of arguments for the site's rule, and perhaps a function that
-- carries the rule's changes over to the job. If it returns a number instead, the job is refused with that code.
return function(site, show, ours)
    if not site then
        return ours
    end
    local unpack = rawget(table, "unpack") or rawget(_G, "unpack")
    return function(...)
        local arguments, finish = show(...)
        if type(arguments) == "number" then
            return arguments
        end
        local ran, result = pcall(site, unpack(arguments, 1, select("#", ...)))
        -- Slurm also accepts a job if the rule returns anything but a number.
        local code = ran and result and tonumber(result) or slurm.SUCCESS
        if code ~= slurm.SUCCESS then
            return code
        end
        if finish then
            finish()
        end
        code = ours(...)
        -- Older releases of Slurm accept a job when a rule raises an error, so the site's error waits until our rule
        -- has run.
        if not ran and code == slurm.SUCCESS then
            error(result, 0)
        end
        return code
    end
end
