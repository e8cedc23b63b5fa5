-- Sends a fraction to the partition that the site keeps for the fractions of the one that it would go to. Only there
-- can Slurm spread fractions over nodes and leave other jobs where they are.
local use = ...
local cluster = use("cluster")
local reach = use("reach")
local settings = use("settings")

-- `part_list` has the partitions that the user may use.
return function(job, part_list)
    -- A reservation may be bound to its partition.
    if not next(settings.fraction_partitions) or job.reservation then
        return
    end
    local asked = job.partition or reach.default_partition(part_list)
    if not asked or #asked > cluster.LONGEST_NAMES then
        return
    end
    local names, seen, is_moved = {}, {}, false
    for name in asked:gmatch("[^,]+") do
        local target = settings.fraction_partitions[name]
        local from, to = part_list[name], target and part_list[target]
        -- A partition that an admin has closed must not stay open for fractions.
        if from and to and from.state_up == to.state_up then
            name, is_moved = target, true
        end
        names[#names + 1], seen[name] = not seen[name] and name or nil, true
    end
    if is_moved then
        job.partition = table.concat(names, ",")
    end
end
