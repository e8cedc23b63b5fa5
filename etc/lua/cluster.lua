-- The nodes and partitions that slurmctld has now, which may differ from those that `configure` saw.
--
-- The settings group the GPU nodes into kinds. This adds to each kind its `partitions`, each with how many of the
-- kind's nodes it has, and `present`: the list of those of its nodes that some partition has. Slurm refuses a job that
-- names any node it does not know.
local use = ...
local hostlist = use("hostlist")
local memo = use("memo")
local settings = use("settings")

local cluster = {}

local MOST_NODES = 2 ^ 20
-- Slurm refuses a job whose partitions take more than 1024 characters, but only after job_submit.
cluster.LONGEST_NAMES = 2048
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

-- The nodes in a user's list, or nil where Slurm must judge it.
function cluster.expand(list)
    return hostlist.expand(list, settings.node_count, cluster.kind_of)
end

-- Those of `names` that slurmctld is known to have, as a list.
function cluster.present(names)
    local kept = {}
    for _, name in ipairs(names) do
        kept[#kept + 1] = is_present[name] and name or nil
    end
    return hostlist.fold(kept)
end

-- A node that leaves its partitions still exists. Only a restart removes it, and that loads this file again.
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

-- Catch up with the partitions in the text `names`. Returns those that the user may use, as such a text, or false.
function cluster.follow(part_list, names)
    if missing > 0 then
        cluster.follow_all(part_list)
    end
    if not names or #names > cluster.LONGEST_NAMES then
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
