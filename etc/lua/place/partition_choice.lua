-- Changes the partitions of a fraction to those that can serve it. `part_list` is Slurm's table of the partitions that
-- the user may use.
local use = ...
local job_fields = use("lib/job_fields")
local job_scope = use("place/job_scope")
local refusal = use("lib/refusal")
local settings = use("settings")

local refuse = refusal.raise
local partition_choice = {}

-- Replaces each of the job's partitions with the one that the site keeps for its fractions. Only in such a partition
-- can Slurm spread fractions over nodes and leave other jobs where they are.
function partition_choice.redirect(job, part_list)
    -- A reservation may be bound to its partition.
    if not next(settings.fraction_partitions) or job.reservation then
        return
    end
    local asked = job.partition or job_scope.default_partition(part_list)
    if not asked or #asked > job_fields.LONGEST_LIST then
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
        if not seen[name] then
            names[#names + 1], seen[name] = name, true
        end
    end
    if is_moved then
        job.partition = table.concat(names, ",")
    end
end

-- Takes out of the job the partitions that give each job whole nodes. Returns its scope, and a note if there were any.
function partition_choice.drop_exclusive(job, part_list)
    local scope, kept, dropped = job_scope.of(job, part_list), {}, nil
    for _, name in ipairs(scope.partitions or {}) do
        if part_list[name].max_share == 0 then
            dropped = name
        end
    end
    if not dropped then
        return scope
    end
    for name in (job.partition or ""):gmatch("[^,]+") do
        if not (part_list[name] and part_list[name].max_share == 0) then
            kept[#kept + 1] = name
        end
    end
    if #kept == 0 then
        refuse("partition '%s' gives each job whole nodes; choose another, or use --gres=gpu:1", dropped)
    end
    job.partition = table.concat(kept, ",")
    return job_scope.of(job, part_list),
        refusal.message("partition '%s' gives each job whole nodes, so this job keeps to %s", dropped, job.partition)
end

return partition_choice
