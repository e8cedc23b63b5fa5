-- A job's scope: the partitions, nodes and kinds of node that it may run on.
local use = ...
local cluster = use("place/cluster")
local memo = use("lib/memo")
local settings = use("settings")

local job_scope = {}

function job_scope.default_partition(part_list)
    for name, partition in pairs(part_list) do
        if partition.flag_default == 1 then
            return name
        end
    end
end

local function describe(names, nodes)
    if nodes then
        return "on " .. table.concat(nodes, ",", 1, math.min(#nodes, 4)) .. (#nodes > 4 and "..." or "")
    end
    return names and "in partition '" .. names .. "'" or "in this cluster"
end

local function new_scope(names, nodes)
    local scope = {kinds = {}, nodes = nodes, partitions = names and {} or nil, recall = memo.new()}
    scope.where = describe(names, nodes)
    for name in (names or ""):gmatch("[^,]+") do
        table.insert(scope.partitions, name)
    end
    local named = {}
    for _, node in ipairs(nodes or {}) do
        named[cluster.kind_of(node) or "none"] = true
    end
    for _, kind in ipairs(settings.kinds) do
        local inside = not names and kind.present ~= ""
        if not nodes or named[kind] then
            for _, name in ipairs(scope.partitions or {}) do
                inside = inside or kind.partitions[name]
            end
            if inside then
                scope.kinds[#scope.kinds + 1] = kind
            end
        end
    end
    return scope
end

-- The scope of a longer --nodelist is not cached.
local LONGEST_KEY = 32
-- This many node names take about as much memory as one answer in a cache.
local NODES_PER_ANSWER = 8
local recall_scope, recall_listed = memo.new(), memo.new()

-- Returns where a job may run: `partitions` and `nodes` (lists, or nil for any), and the `kinds` of node that they
-- contain. `where` says so in words, and `recall` is a cache (see lib/memo.lua) for what follows from the scope.
-- `part_list` has the partitions that the user may use. Any other that the job names is left for Slurm to refuse.
function job_scope.of(job, part_list)
    -- A reservation may bring its own partition.
    local names = job.partition or (not job.reservation and job_scope.default_partition(part_list))
    names = cluster.follow(part_list, names)
    local listed = job.req_nodes or ""
    local function compute()
        local nodes = cluster.expand(listed)
        return new_scope(names, nodes and #nodes > 0 and nodes or nil), nodes and #nodes / NODES_PER_ANSWER
    end
    local scope = listed == "" and recall_scope(names, compute)
        or #listed <= LONGEST_KEY and recall_listed((names or "") .. " " .. listed, compute) or compute()
    scope.part_list = part_list
    return scope
end

return job_scope
