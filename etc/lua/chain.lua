-- Runs a site's own rule and then ours, so that ours have the last word. It needs no other file.
--
-- `show` takes Slurm's arguments. It returns those for the site's rule, and perhaps a function that carries the
-- rule's changes over to the job. If it returns a number instead, the job is refused with that code.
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
        -- Slurm, too, takes anything but a number for consent.
        local code = ran and result and tonumber(result) or slurm.SUCCESS
        if code ~= slurm.SUCCESS then
            return code
        end
        if finish then
            finish()
        end
        code = ours(...)
        -- Older releases let a job through when a rule fails, so the failure had to wait until ours had run.
        if not ran and code == slurm.SUCCESS then
            error(result, 0)
        end
        return code
    end
end
