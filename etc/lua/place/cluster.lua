-- The nodes and partitions that slurmctld has now, which may differ from those that `configure` saw.
--
-- The settings group the GPU nodes into kinds of alike nodes, so that the cost of a submission does not grow with the
-- cluster. A kind has `nodes`, `count`, `driver`, `cpus` (of its largest node), and `gpus`: groups with `model`,
-- `type`, `mode`, `shards` and `count`. This file adds `partitions`, each with how many of the kind's nodes it has, and
-- `present`, the host list of those of its nodes that some partition has. Slurm refuses a job that names a node that it
-- does not know.
local use = ...
local hostlist = use("lib/hostlist")
local job_fields = use("lib/job_fields")
local memo = use("lib/memo")
local settings = use("settings")

local cluster = {}

local MOST_NODES = 2 ^ 20
local kind_of, names_of = {}, {}
local lists, is_present, missing = {}, {}, settings.node_count

for _, kind in ipairs(settings.kinds) do
    kind.partitions, kind.present = {}, ""
end

function cluster.kind_of(node)
    if not next(kind_of) then
        for _, kind in ipairs(settings.kinds) do
            names_of[kind] = hostlist.expand(kind.nodes, kind.count)
            for _, name in ipairs(names_of[kind]) do
                kind_of[name] = kind
            end
        end
    end
    return kind_of[node]
end

-- The nodes in a user's host list, or nil if the list is left for Slurm to judge.
function cluster.expand(list)
    return hostlist.expand(list, settings.node_count, cluster.kind_of)
end

-- Those of `names` that slurmctld is known to have, as a host list.
function cluster.present(names)
    local kept = {}
    for _, name in ipairs(names) do
        if is_present[name] then
            kept[#kept + 1] = name
        end
    end
    return hostlist.fold(kept)
end

-- Records that the partition `name` has the nodes in `list`. A node that leaves its partitions stays present: only a
-- restart of slurmctld removes it, and that loads this file again.
local function learn(name, list)
    local inside, grown = {}, {}
    for _, node in ipairs(hostlist.expand(list, MOST_NODES) or {}) do
        local kind = cluster.kind_of(node)
        if kind and not is_present[node] then
            grown[kind], missing = true, missing - 1
        end
        inside[kind or "other"], is_present[node] = (inside[kind or "other"] or 0) + 1, true
    end
    for _, kind in ipairs(settings.kinds) do
        kind.partitions[name] = inside[kind]
        if grown[kind] then
            kind.present = missing == 0 and kind.nodes or cluster.present(names_of[kind])
        end
    end
    lists[name] = list
    memo.forget_all()
end

local function follow(name, partition)
    local list = partition.nodes or ""
    if list ~= lists[name] then
        learn(name, list)
    end
end

function cluster.follow_all(part_list)
    for name, partition in pairs(part_list) do
        follow(name, partition)
    end
end

-- Catches up with the partitions in the comma-separated text `names`. Returns those that the user may use, as such a
-- text, or false if there are none.
function cluster.follow(part_list, names)
    if missing > 0 then
        cluster.follow_all(part_list)
    end
    if not names or #names > job_fields.LONGEST_LIST then
        return false
    end
    local usable, seen = {}, {}
    for name in names:gmatch("[^,]+") do
        if part_list[name] and not seen[name] then
            follow(name, part_list[name])
            usable[#usable + 1], seen[name] = name, true
        end
    end
    return usable[1] ~= nil and table.concat(usable, ",")
end

return cluster
