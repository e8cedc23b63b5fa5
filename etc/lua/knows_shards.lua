-- Whether a site's own script speaks of shards, apart from the line that we added to it.
return function(script)
    local file = assert(io.open(script))
    local text = file:read("*a")
    file:close()
    return text:gsub("[^\n]*added by slurm%-fraction", ""):find("shard", 1, true) ~= nil
end
