-- Keeps a job to the GPUs that suit it, by giving it one GRES type and a list of excluded nodes. These two hold
-- whatever else the job asks for, while a feature would not, since --prefer replaces the constraint. gpu_needs.lua
-- describes the argument `need`.
local use = ...
local cluster = use("place/cluster")
local settings = use("settings")

local type_choice = {}

local UNTYPED = false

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

-- Whether Slurm could give a job of this type an unsuitable GPU on a node of `kind`.
function type_choice.is_unsafe(kind, gres_type, need)
    return (select(2, offer(kind, gres_type, need)))
end

-- How many suitable GPUs a job of this type can safely get on a node of `kind`.
local function reachable(kind, gres_type, need)
    local suitable, unsafe = offer(kind, gres_type, need)
    return (not unsafe and suitable >= need.count) and suitable or 0
end

function type_choice.reaches(scope, gres_type, need)
    for _, kind in ipairs(scope.kinds) do
        if reachable(kind, gres_type, need) > 0 then
            return true
        end
    end
    return false
end

-- The nodes of every kind that passes `test`, as a host list. It names only nodes that slurmctld has.
local function nodes_where(test)
    local chosen = {}
    for _, kind in ipairs(settings.kinds) do
        if kind.present ~= "" and test(kind) then
            chosen[#chosen + 1] = kind.present
        end
    end
    return table.concat(chosen, ",")
end

-- The nodes on which Slurm could give a job of this type an unsuitable GPU. The list covers every partition, since the
-- owner can move a pending job to another.
function type_choice.unsafe_nodes(gres_type, need)
    return nodes_where(function(kind) return type_choice.is_unsafe(kind, gres_type, need) end)
end

-- The nodes that a fraction must exclude. The planner chooses the GPUs itself, so under it these are only the nodes
-- that have too few suitable ones.
function type_choice.excluded(gres_type, need)
    if settings.planner then
        return nodes_where(function(kind) return offer(kind, UNTYPED, need) < need.count end)
    end
    return type_choice.unsafe_nodes(gres_type, need)
end

-- The first of `nodes` that cannot serve the job, or nil; and whether any can.
function type_choice.unfit_node(nodes, gres_type, need)
    local unfit, any_fit
    for _, node in ipairs(nodes) do
        local kind = cluster.kind_of(node)
        if kind and reachable(kind, gres_type, need) > 0 then
            any_fit = true
        else
            unfit = unfit or node
        end
    end
    return unfit, any_fit
end

-- Returns the type (false for none) that reaches the most suitable GPUs, or nil if none reaches any; and whether it
-- reaches all of them.
function type_choice.best_type(scope, need, prefer_typed)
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

-- Adds a host list to the job's excluded nodes. It goes first, so that nothing in the user's list can change how it is
-- read.
function type_choice.exclude(job, nodes)
    local own = job.exc_nodes or ""
    if nodes ~= "" and own ~= nodes and own:sub(1, #nodes + 1) ~= nodes .. "," then
        job.exc_nodes = own == "" and nodes or nodes .. "," .. own
    end
end

return type_choice
