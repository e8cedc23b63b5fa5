-- Finds the GPUs that can honour a request, or says which part of it none can.
local use = ...
local reach = use("reach")
local refusal = use("refusal")
local settings = use("settings")
local sizes = use("sizes")

local refuse = refusal.raise
local placement = {}

local DRIVER_FOR = {sm = 555, ceiling = 615, hard = 615, weight = 620}

-- The driver branch that the request's options need, and the option that needs it.
local function driver_needed(wanted)
    if wanted.weight then
        return DRIVER_FOR.weight, "gpu_weight"
    elseif wanted.ceiling then
        return DRIVER_FOR.ceiling, "a burst ceiling"
    elseif wanted.mode == "sm" then
        return DRIVER_FOR.sm, "mode:sm"
    end
end

-- An MPS server takes 48 clients on the oldest drivers that we serve, and then refuses a job that Slurm admitted.
local MPS_CLIENTS = 48

local function least_shards(group, mode)
    return math.max(settings.min_shards, mode == "sm" and math.floor(group.shards / (MPS_CLIENTS + 1)) + 1 or 0)
end

local function can_cap(kind)
    return not (settings.hard_only and kind.driver and kind.driver < DRIVER_FOR.hard)
end

local function in_pool(group, mode)
    return group.mode == nil or group.mode == mode
end

-- What reach.lua must know of a fraction whose `shards` and `limit` (in shards) are settled.
function placement.need(fraction)
    local driver = driver_needed(fraction)
    return {
        count = fraction.gpus,
        suits = function(kind, group)
            return in_pool(group, fraction.mode)
                and group.shards >= fraction.limit
                and fraction.shards >= least_shards(group, fraction.mode)
                and (fraction.gpu_shards or group.shards) == group.shards
                and (fraction.model or group.model) == group.model
                and (not driver or (kind.driver or 0) >= driver)
                and can_cap(kind)
        end,
        -- Slurm passes over a GPU that is too small, unless it may add several together.
        ignored = function(group)
            return group.shards < fraction.shards and not settings.multiple_sharing
        end,
    }
end

local function describe(scope)
    if scope.nodes then
        return "on " .. table.concat(scope.nodes, ",", 1, math.min(#scope.nodes, 4))
            .. (#scope.nodes > 4 and "..." or "")
    end
    return scope.partitions and "in partition '" .. table.concat(scope.partitions, ",") .. "'" or "in this cluster"
end

local function offers_of(kinds)
    local offers = {}
    for _, kind in ipairs(kinds) do
        for _, group in ipairs(kind.gpus) do
            if group.shards > 0 then
                offers[#offers + 1] = {kind = kind, group = group}
            end
        end
    end
    return offers
end

local all_offers = offers_of(settings.kinds)

local function keep(offers, test)
    local kept = {}
    for _, offer in ipairs(offers) do
        if test(offer.kind, offer.group) then
            kept[#kept + 1] = offer
        end
    end
    return kept
end

-- How to reach the GPUs that pass `test`, if any lie outside the scope; else `otherwise`.
local function remedy(scope, test, otherwise)
    local partitions = {}
    for _, offer in ipairs(keep(all_offers, test)) do
        for name in pairs(offer.kind.partitions) do
            partitions[name] = true
        end
    end
    for _, name in ipairs(scope.partitions or {}) do
        if scope.nodes and partitions[name] then
            return "name other nodes, or drop --nodelist"
        end
    end
    local name = refusal.names(partitions)[1]
    return name and "try --partition=" .. name or otherwise
end

-- The offers in the scope that pass each test of model, mode and driver in turn.
local function narrow(wanted, scope)
    local offers, where = offers_of(scope.kinds), describe(scope)
    local tests = {}
    local function passes_all(kind, group)
        for _, test in ipairs(tests) do
            if not test(kind, group) then
                return false
            end
        end
        return true
    end
    local function demand(test, problem, otherwise, subject)
        tests[#tests + 1] = test
        offers = keep(offers, test)
        if #offers == 0 then
            refuse(problem .. "; %s", subject, where, remedy(scope, passes_all, otherwise))
        end
    end

    if #offers == 0 then
        refuse("%s: no GPU %s is shared; %s", wanted.said.size, where,
            remedy(scope, passes_all, "use --gres=gpu:1, or ask your administrator to run `slurm-fraction configure`"))
    end
    if wanted.model then
        demand(function(_, group) return group.model == wanted.model end,
            "%s: no shared GPU %s is of this model", "leave the model out", wanted.said.model)
    end
    demand(function(_, group) return in_pool(group, wanted.mode) end, "no GPU in the pool for mode:%s is %s",
        wanted.mode == "sm" and "use mode:timeslice, or ask your administrator to set sm_gpus in fraction.yaml"
            or "add mode:sm", wanted.mode)
    local driver, option = driver_needed(wanted)
    if driver then
        local unknown = #keep(offers, function(kind) return kind.driver == nil end) > 0
        demand(function(kind) return (kind.driver or 0) >= driver end,
            "%s needs NVIDIA driver " .. driver .. " or later, which no node %s "
                .. (unknown and "is known to have" or "has"),
            unknown and "drop it, or ask your administrator to set `driver` in fraction.yaml" or "drop it", option)
    end
    if settings.hard_only then
        demand(can_cap, "%s: this cluster demands hard caps, and no node %s has NVIDIA driver "
            .. DRIVER_FOR.hard .. " or later", "use --gres=gpu:1", wanted.said.size)
    end
    return offers
end

local function one_gpu_size(wanted, offers, where)
    local shards, models = offers[1].group.shards, {}
    for _, offer in ipairs(offers) do
        models[offer.group.model] = true
        shards = shards == offer.group.shards and shards
    end
    if not shards then
        local names = refusal.names(models)
        refuse("%s: the GPUs %s differ in size (%s); name a model, as in gpu:%s:1, or give a size",
            wanted.size.share and wanted.said.size or wanted.said.ceiling, where, table.concat(names, ", "), names[1])
    end
    return shards
end

local function check_fits(shards, said, offers, wanted, scope)
    local largest = 0
    for _, offer in ipairs(offers) do
        largest = math.max(largest, offer.group.shards)
    end
    if shards > largest then
        local function is_larger(_, group)
            return group.shards >= shards and in_pool(group, wanted.mode)
                and (wanted.model or group.model) == group.model
        end
        local elsewhere = #keep(offers_of(scope.kinds), is_larger) == 0 and remedy(scope, is_larger)
        refuse("%s: the largest suitable GPU %s offers %s; ask for no more, or %s", said, describe(scope),
            sizes.format_shards(largest), elsewhere or "for whole GPUs with --gres=gpu:N")
    end
end

local function check_minimum(wanted, offers)
    local least = math.huge
    for _, offer in ipairs(offers) do
        least = math.min(least, least_shards(offer.group, wanted.mode))
    end
    if wanted.shards < least then
        refuse("%s: %s is below the minimum that %s; ask for %s:%s (shard:%s) or more", wanted.said.size,
            sizes.format_shards(wanted.shards),
            least > settings.min_shards and "keeps mode:sm within MPS's limit on clients"
                or "leaves room for a CUDA context",
            settings.memory_name, sizes.format_shards(least), least)
    end
end

-- Settle `shards`, `limit` and, for a share, `gpu_shards`.
local function measure(wanted, offers, scope)
    local said = wanted.said
    if wanted.size.share or (wanted.ceiling and wanted.ceiling.share) then
        wanted.gpu_shards = one_gpu_size(wanted, offers, describe(scope))
    end
    wanted.shards = sizes.in_shards(wanted.size, wanted.gpu_shards)
    check_minimum(wanted, offers)
    check_fits(wanted.shards, said.size, offers, wanted, scope)
    wanted.limit = wanted.ceiling and sizes.in_shards(wanted.ceiling, wanted.gpu_shards) or wanted.shards
    if wanted.limit < wanted.shards then
        refuse("%s: the burst ceiling is below the request, %s; raise it or drop it", said.ceiling,
            sizes.format_shards(wanted.shards))
    end
    check_fits(wanted.limit, said.ceiling, offers, wanted, scope)
end

-- Refuse a --nodelist that the job cannot use. Slurm's own refusal would not say why.
function placement.check_nodes(nodes, is_choice, gres_type, need)
    local unfit, any_fit = reach.unfit_node(nodes, gres_type, need)
    if unfit and not (is_choice and any_fit) then
        refuse("node %s has no GPU in this fraction's pool that can honour it; name other nodes, or none", unfit)
    end
end

-- Adds to the request `shards`, `limit`, `gres_type` (false for none), `excluded`, and `partial` if the type
-- leaves out some suitable GPUs.
function placement.place(wanted, scope, max_nodes)
    local offers = narrow(wanted, scope)
    measure(wanted, offers, scope)
    local need = placement.need(wanted)
    if settings.planner then
        -- The planner names the very GPUs, so a node needs only to have enough that suit.
        wanted.gres_type, wanted.excluded = false, reach.lacking(need)
        need.ignored = function() return true end
    end
    local gres_type, reaches_all = reach.best_type(scope, need, wanted.model ~= nil)
    if gres_type == nil and wanted.gpus > 1 then
        refuse("%s: no node %s has that many GPUs that can honour this fraction; ask for fewer on each node",
            wanted.said.gpus, describe(scope))
    elseif gres_type == nil then
        refuse("%s: Slurm cannot tell the suitable GPUs %s from the others on their nodes; %s", wanted.said.size,
            describe(scope), "ask your administrator to give them types")
    end
    if not settings.planner then
        wanted.gres_type, wanted.partial = gres_type, not reaches_all
        wanted.excluded = reach.excluded(gres_type, need)
    end
    if scope.nodes then
        placement.check_nodes(scope.nodes, #scope.nodes > max_nodes, wanted.gres_type, need)
    end
end

return placement
