-- Whether a site's own script mentions shards, apart from the line that we added to it. If it does, its rules are shown
-- a fraction's shards as well as its GPUs.
return function(script)
    local file = assert(io.open(script))
    local text = file:read("*a")
    file:close()
    for line in text:gmatch("[^\n]+") do
        if (line:match("^.*added by slurm%-fraction(.*)") or line):find("shard", 1, true) then
            return true
        end
    end
    return false
end
