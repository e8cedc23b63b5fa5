-- How large a fraction can become and still run. It needs enough nodes under one GRES type, and they must not be among
-- those that it excludes already, since a retry lifts no exclusion.
local use = ...
local cluster = use("place/cluster")
local gpu_needs = use("place/gpu_needs")
local settings = use("settings")
local type_choice = use("place/type_choice")

local growth = {}

-- The sizes of the retries that lead from `shards` to `most`.
function growth.doublings(shards, most)
    local steps = {}
    while shards < most do
        shards = math.min(2 * shards, most)
        steps[#steps + 1] = shards
    end
    return steps
end

-- How many nodes of each kind the list names, or nil if it cannot be read.
local function count_by_kind(list)
    local names = cluster.expand(list or "")
    local counts, seen = {}, {}
    for _, name in ipairs(names or {}) do
        local kind = cluster.kind_of(name)
        if kind and not seen[name] then
            counts[kind], seen[name] = (counts[kind] or 0) + 1, true
        end
    end
    return names and counts
end

-- The largest size that a node of `kind` can give under `gres_type`, or 0.
local function on_node(kind, gres_type, fraction, need)
    if not settings.planner and type_choice.is_unsafe(kind, gres_type, need) then
        return 0
    end
    local counts, smallest, largest = {}, math.huge, 0
    for _, group in ipairs(kind.gpus) do
        if (not gres_type or group.type == gres_type) and need.suits(kind, group) then
            counts[group.shards], smallest = (counts[group.shards] or 0) + group.count, math.min(smallest, group.shards)
        end
    end
    for size in pairs(counts) do
        local enough = 0
        for other, count in pairs(counts) do
            enough = enough + (other >= size and count or 0)
        end
        largest = enough >= fraction.gpus and math.max(largest, size) or largest
    end
    -- Slurm may pick any GPU that holds the request, and that one must hold the burst ceiling too.
    return fraction.limit > fraction.shards and not settings.planner and math.min(smallest, largest) or largest
end

-- What the nodes in `scope` can give under `gres_type`, as a list of {size =, kind =}, the largest first.
local function offers(scope, gres_type, fraction, need)
    local list = {}
    for _, kind in ipairs(scope.kinds) do
        local size = on_node(kind, gres_type, fraction, need)
        if size > 0 then
            list[#list + 1] = {size = size, kind = kind}
        end
    end
    table.sort(list, function(a, b) return a.size > b.size end)
    return list
end

-- The largest size that `nodes` nodes of one partition can give. `is_lost(kind)` says whether the job excludes all
-- nodes of a kind, and `excluded` has, for each kind, how many single nodes it excludes.
local function capacity(list, scope, nodes, excluded, is_lost)
    local largest = 0
    for _, partition in ipairs(scope.partitions or {false}) do
        local found = 0
        for _, offer in ipairs(list) do
            local kind = offer.kind
            local count = partition and (kind.partitions[partition] or 0) or kind.count
            found = found + (is_lost(kind) and 0 or math.max(0, count - (excluded[kind] or 0)))
            if found >= nodes then
                largest = math.max(largest, offer.size)
                break
            end
        end
    end
    return largest
end

-- Returns the type (false for none) under which the fraction can grow most, and that size. The `present` type is kept
-- if no other is better, or if it can give `enough`.
local function roomiest(fraction, present, scope, nodes, excluded, enough)
    local need = gpu_needs.of_fraction(fraction)
    local function is_lost(kind)
        return not settings.planner and type_choice.is_unsafe(kind, present, need)
    end
    local best, most = present, capacity(offers(scope, present, fraction, need), scope, nodes, excluded, is_lost)
    if settings.planner or most >= enough then
        return best, most
    end
    local seen = {[present] = true}
    for _, kind in ipairs(scope.kinds) do
        for _, group in ipairs(kind.gpus) do
            local gres_type = group.type or false
            if not seen[gres_type] then
                seen[gres_type] = true
                local size = capacity(offers(scope, gres_type, fraction, need), scope, nodes, excluded, is_lost)
                if size > most then
                    best, most = gres_type, size
                end
            end
        end
    end
    return best, most
end

-- The most shards that a new job can get, given a fraction that has been placed.
function growth.largest(job, fraction, scope, nodes)
    local function compute(excluded)
        return (select(2, roomiest(fraction, fraction.gres_type, scope, nodes, excluded, math.huge)))
    end
    local function on_any_node()
        local list = offers(scope, fraction.gres_type, fraction, gpu_needs.of_fraction(fraction))
        return list[1] and list[#list].size or 0
    end
    local key = fraction.class .. (fraction.limit > fraction.shards and " bursts" or "")
    local excluded, largest = job.exc_nodes and count_by_kind(job.exc_nodes), 0
    -- job_submit cannot see which nodes have a feature or lie in a reservation, and an update cannot see which nodes
    -- the job named. Such a job grows only to what any of its nodes can give.
    local is_confined = scope.nodes or job.features or job.reservation
    if excluded and not is_confined then
        largest = compute(excluded)
    elseif not (job.exc_nodes or is_confined) then
        largest = scope.recall(string.format("%s largest %.0f", key, nodes), function() return compute({}) end)
    end
    return math.max(fraction.limit, largest > 0 and largest or scope.recall(key .. " any", on_any_node))
end

-- The GRES type for a waiting job that grows to a limit of `enough` shards. `old` is its fraction so far, and
-- `exc_nodes` the list of its exclusions.
function growth.gres_type(old, present, scope, nodes, exc_nodes, enough)
    local best, most = roomiest(old, present, scope, nodes, count_by_kind(exc_nodes) or {}, enough)
    if most >= enough then
        return best
    end
    return present
end

return growth
