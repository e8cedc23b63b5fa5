-- Keeps a job to the GPUs that suit it, with the two means that hold whatever else the job says: one GRES
-- type, and a list of excluded nodes. (A feature would not: --prefer replaces the constraint.)
--
-- The settings group the nodes into kinds, so nothing here grows with the size of the cluster. A kind has
-- `nodes`, `count`, `driver`, `cpus` (of its largest node), and `gpus`: groups with `model`, `type`, `mode`, `shards`,
-- `count`.
local use = ...
local cluster = use("cluster")
local memo = use("memo")
local settings = use("settings")

local reach = {}

local UNTYPED = false
local kind_of = cluster.kind_of

function reach.always()
    return true
end

function reach.default_partition(part_list)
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
        named[kind_of(node) or "none"] = true
    end
    for _, kind in ipairs(settings.kinds) do
        local inside = not names and kind.present ~= ""
        if not nodes or named[kind] then
            for _, name in ipairs(scope.partitions or {}) do
                inside = inside or kind.partitions[name]
            end
            scope.kinds[#scope.kinds + 1] = inside and kind or nil
        end
    end
    return scope
end

local LONGEST_KEY = 32
-- So many names take about the memory of one answer in a memo.
local NODES_PER_ANSWER = 8
local recall_scope, recall_listed = memo.new(), memo.new()

-- Where a job may run: `partitions` and `nodes` (lists, or nil for any), and the `kinds` that they contain.
-- `where` says so in words, and `recall` is a memo for what follows from those. `part_list` has the partitions that
-- the user may use. Slurm has the last word on others.
function reach.scope(job, part_list)
    -- A reservation may bring its own partition.
    local names = job.partition or (not job.reservation and reach.default_partition(part_list))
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

-- How many suitable GPUs a node of `kind` offers under `gres_type`, and whether Slurm could pick a wrong one.
local function offer(kind, gres_type, need)
    local suitable, unsafe = 0, false
    for _, group in ipairs(kind.gpus) do
        if (gres_type == UNTYPED or group.type == gres_type) and (group.shards > 0 or need.whole) then
            if need.suits(kind, group) then
                suitable = suitable + group.count
            elseif not (need.ignored and need.ignored(group)) then
                unsafe = true
            end
        end
    end
    return suitable, unsafe
end

function reach.is_unsafe(kind, gres_type, need)
    return (select(2, offer(kind, gres_type, need)))
end

local function reachable(kind, gres_type, need)
    local suitable, unsafe = offer(kind, gres_type, need)
    return (not unsafe and suitable >= need.count) and suitable or 0
end

function reach.reaches(scope, gres_type, need)
    for _, kind in ipairs(scope.kinds) do
        if reachable(kind, gres_type, need) > 0 then
            return true
        end
    end
    return false
end

-- The nodes to exclude, in every partition, since the owner can move a pending job to another.
function reach.excluded(gres_type, need)
    local lists = {}
    for _, kind in ipairs(settings.kinds) do
        local _, unsafe = offer(kind, gres_type, need)
        if unsafe and kind.present ~= "" then
            lists[#lists + 1] = kind.present
        end
    end
    return table.concat(lists, ",")
end

-- The nodes that have too few suitable GPUs.
function reach.lacking(need)
    local lists = {}
    for _, kind in ipairs(settings.kinds) do
        if offer(kind, UNTYPED, need) < need.count and kind.present ~= "" then
            lists[#lists + 1] = kind.present
        end
    end
    return table.concat(lists, ",")
end

-- The first of `nodes` that cannot serve the job, or nil; and whether any can.
function reach.unfit_node(nodes, gres_type, need)
    local unfit, any_fit
    for _, node in ipairs(nodes) do
        local kind = kind_of(node)
        if kind and reachable(kind, gres_type, need) > 0 then
            any_fit = true
        else
            unfit = unfit or node
        end
    end
    return unfit, any_fit
end

-- The type (false for none) that reaches most GPUs, or nil if none reaches any; and whether it reaches all.
--
-- `need` has `count` (GPUs per node), `suits(kind, group)`, and optionally `whole`, and `ignored(group)` for
-- unsuitable GPUs that Slurm would not pick anyway.
function reach.best_type(scope, need, prefer_typed)
    local candidates, reached, suitable = {}, {}, 0
    for _, kind in ipairs(scope.kinds) do
        local seen = {}
        for _, group in ipairs(kind.gpus) do
            if group.type and not seen[group.type] then
                seen[group.type] = true
                if not reached[group.type] then
                    candidates[#candidates + 1], reached[group.type] = group.type, 0
                end
                reached[group.type] = reached[group.type] + reachable(kind, group.type, need) * kind.count
            end
        end
        local here, unsafe = offer(kind, UNTYPED, need)
        here = here >= need.count and here * kind.count or 0
        reached[UNTYPED] = (reached[UNTYPED] or 0) + (unsafe and 0 or here)
        suitable = suitable + here
    end
    if not need.typed_only then
        table.insert(candidates, prefer_typed and #candidates + 1 or 1, UNTYPED)
    end
    local best, most = nil, 0
    for _, candidate in ipairs(candidates) do
        if (reached[candidate] or 0) > most then
            best, most = candidate, reached[candidate]
        end
    end
    return best, most == suitable
end

-- Ours come first, so that nothing in the user's list can change how they are read.
function reach.exclude(job, nodes)
    local own = job.exc_nodes or ""
    if nodes ~= "" and own ~= nodes and own:sub(1, #nodes + 1) ~= nodes .. "," then
        job.exc_nodes = own == "" and nodes or nodes .. "," .. own
    end
end

return reach
