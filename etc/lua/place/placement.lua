-- Finds the GPUs that can honour a request, or refuses it and says which part of it no GPU can honour.
local use = ...
local auto_size = use("history/auto_size")
local cluster = use("place/cluster")
local drivers = use("request/drivers")
local gpu_needs = use("place/gpu_needs")
local memo = use("lib/memo")
local node_size = use("options/node_size")
local refuse = use("lib/refusal").raise
local settings = use("settings")
local sizes = use("request/sizes")
local spelling = use("lib/spelling")
local type_choice = use("place/type_choice")

local placement = {}

-- An offer is one group of shared GPUs, with the kind of node that has it.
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

-- Advice on how to reach the GPUs that pass `test`, if any lie outside the scope, or else the text `otherwise`.
local function remedy(scope, test, otherwise)
    local partitions = {}
    cluster.follow_all(scope.part_list)
    for _, offer in ipairs(keep(all_offers, test)) do
        for name in pairs(offer.kind.partitions) do
            partitions[name] = scope.part_list[name] and scope.part_list[name].max_share ~= 0 or nil
        end
    end
    for _, name in ipairs(scope.partitions or {}) do
        if scope.nodes and partitions[name] then
            return "name other nodes, or drop --nodelist"
        end
    end
    local name = spelling.sorted_keys(partitions)[1]
    return name and "try --partition=" .. name or otherwise
end

-- The offers in the scope that have the right model, mode and driver. Refuses the job at the first of these that none
-- has.
local function narrow(wanted, scope)
    local offers, where = offers_of(scope.kinds), scope.where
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
    demand(function(_, group) return gpu_needs.in_pool(group, wanted.mode) end, "no GPU in the pool for mode:%s is %s",
        wanted.mode == "sm" and "use mode:timeslice, or ask your administrator to set sm_gpus in fraction.yaml"
            or "add mode:sm", wanted.mode)
    local driver, option = drivers.needed(wanted)
    if driver then
        local unknown = #keep(offers, function(kind) return kind.driver == nil end) > 0
        demand(function(kind) return (kind.driver or 0) >= driver end,
            "%s needs NVIDIA driver " .. driver .. " or later, which no node %s "
                .. (unknown and "is known to have" or "has"),
            unknown and "drop it, or ask your administrator to set `driver` in fraction.yaml" or "drop it", option)
    end
    if settings.hard_only then
        demand(gpu_needs.can_cap, "%s: this cluster demands hard caps, and no node %s has NVIDIA driver "
            .. drivers.FIRST_WITH.hard .. " or later", "use --gres=gpu:1", wanted.said.size)
    end
    return offers
end

-- The `least` and the `largest` fraction that some offer takes, and `gpu_shards` if all their GPUs are of one size.
local function survey(wanted, scope)
    local offers = narrow(wanted, scope)
    local found = {least = math.huge, largest = 0, gpu_shards = offers[1].group.shards, models = {}}
    for _, offer in ipairs(offers) do
        local group = offer.group
        found.least = math.min(found.least, gpu_needs.least_shards(group, wanted.mode))
        found.largest = math.max(found.largest, group.shards)
        found.gpu_shards = found.gpu_shards == group.shards and group.shards
        found.models[group.model] = true
        found.may_lack_log = found.may_lack_log or drivers.lacks_log(offer.kind)
    end
    return found
end

local function check_fits(shards, said, found, wanted, scope)
    if shards > found.largest then
        local function is_larger(_, group)
            return group.shards >= shards and gpu_needs.in_pool(group, wanted.mode)
                and (wanted.model or group.model) == group.model
        end
        local elsewhere = #keep(offers_of(scope.kinds), is_larger) == 0 and remedy(scope, is_larger)
        refuse("%s: the largest suitable GPU %s offers %s; ask for no more, or %s", said, scope.where,
            sizes.format_shards(found.largest), elsewhere or "for whole GPUs with --gres=gpu:N")
    end
end

-- Sets the request's `shards`, `limit` and, for a share, `gpu_shards`. Refuses a size that no offer takes.
local function measure(wanted, found, scope)
    local said = wanted.said
    if wanted.size.share or (wanted.ceiling and wanted.ceiling.share) then
        if not found.gpu_shards then
            local models = spelling.sorted_keys(found.models)
            refuse("%s: the GPUs %s differ in size (%s); name a model, as in gpu:%s:1, or give a size",
                wanted.size.share and said.size or said.ceiling, scope.where, table.concat(models, ", "), models[1])
        end
        wanted.gpu_shards = found.gpu_shards
    end
    wanted.may_lack_log = found.may_lack_log
    if wanted.size.auto then
        local ceiling = wanted.ceiling and sizes.in_shards(wanted.ceiling, wanted.gpu_shards) or math.huge
        local largest = math.min(found.largest, math.max(ceiling, found.least))
        local can_retry = wanted.may_retry and not found.may_lack_log
        wanted.shards, wanted.size_note = auto_size.shards(wanted.job, found.least, largest, can_retry)
    else
        wanted.shards = sizes.in_shards(wanted.size, wanted.gpu_shards)
    end
    if wanted.shards < found.least then
        refuse("%s: %s is below the minimum that %s; ask for %s:%s (shard:%s) or more", said.size,
            sizes.format_shards(wanted.shards),
            found.least > settings.min_shards and "keeps mode:sm within MPS's limit on clients"
                or "leaves room for a CUDA context",
            settings.memory_name, sizes.format_shards(found.least), found.least)
    end
    check_fits(wanted.shards, said.size, found, wanted, scope)
    wanted.limit = wanted.ceiling and sizes.in_shards(wanted.ceiling, wanted.gpu_shards) or wanted.shards
    if wanted.limit < wanted.shards then
        refuse("%s: the burst ceiling is below the request, %s; raise it or drop it", said.ceiling,
            sizes.format_shards(wanted.shards))
    end
    check_fits(wanted.limit, said.ceiling, found, wanted, scope)
end

-- Refuses a --nodelist that the job cannot use, since Slurm's own refusal would not say why. `is_choice` says that the
-- list has more nodes than the job needs.
function placement.check_nodes(nodes, is_choice, gres_type, need)
    local unfit, any_fit = type_choice.unfit_node(nodes, gres_type, need)
    if unfit and not (is_choice and any_fit) then
        refuse("node %s has no GPU in this fraction's pool that can honour it; name other nodes, or none", unfit)
    end
end

-- The sizes at which some GPU starts or stops suiting a fraction.
local thresholds = {}
for _, offer in ipairs(all_offers) do
    thresholds[offer.group.shards + 1], thresholds[gpu_needs.least_shards(offer.group, "sm")] = true, true
end

-- A number that is the same for sizes that suit the same GPUs.
local function size_class(shards)
    local passed = 0
    for threshold in pairs(thresholds) do
        passed = passed + (shards >= threshold and 1 or 0)
    end
    return passed
end

local recall_excluded = memo.new()

local function refuse_count(wanted, scope, need)
    local fewer = "ask for fewer on each node, with --nodes and --gpus-per-node"
    local most = node_size.gpus(scope.kinds, wanted.mode, wanted.model)
    if wanted.mode ~= "sm" or settings.planner or most >= wanted.gpus then
        refuse("%s: no node %s has that many GPUs that can honour this fraction; " .. fewer, wanted.said.gpus,
            scope.where)
    end
    local function has_enough(kind, group)
        return need.suits(kind, group) and group.count >= wanted.gpus
    end
    refuse("%s: the pool for mode:sm has at most %s of a node's GPUs %s; " .. fewer .. ", or %s", wanted.said.gpus,
        most, scope.where, remedy(scope, has_enough, "ask your administrator to add to sm_gpus in fraction.yaml"))
end

local function choose(wanted, scope, class)
    local need = gpu_needs.of_fraction(wanted)
    if settings.planner then
        -- The planner chooses the GPUs itself, so a node needs only to have enough that suit.
        need.ignored = gpu_needs.ignore_all
    end
    local gres_type, reaches_all = type_choice.best_type(scope, need, wanted.model ~= nil)
    if gres_type == nil and wanted.gpus > 1 then
        refuse_count(wanted, scope, need)
    elseif gres_type == nil then
        refuse("%s: Slurm cannot tell the suitable GPUs %s from the others on their nodes; ask your administrator "
            .. "to give them types", wanted.said.size, scope.where)
    end
    if wanted.kept_type ~= nil and type_choice.reaches(scope, wanted.kept_type, need) then
        gres_type = wanted.kept_type
    end
    gres_type = not settings.planner and gres_type
    local excluded = recall_excluded(class .. " " .. (gres_type or ""), function()
        return type_choice.excluded(gres_type, need)
    end)
    return {need = need, gres_type = gres_type, excluded = excluded, partial = not (reaches_all or settings.planner)}
end

-- Places a request in a scope, and adds these fields to it:
--   shards, limit  its size and its burst ceiling, in shards
--   gres_type      the type of shards to ask for, or false for none
--   excluded       the host list that the job must exclude
--   partial        whether the type leaves out some suitable GPUs
--   class          a key that is the same for requests that suit the same GPUs
-- If the request has a `kept_type`, that type is taken as long as it reaches any GPU. For gpu_mem:auto this also reads
-- `job` and `may_retry`, and adds `size_note`.
function placement.place(wanted, scope, max_nodes)
    local demands = wanted.mode .. " " .. (drivers.needed(wanted) or 0) .. " " .. (wanted.model or "")
    measure(wanted, scope.recall(demands, function() return survey(wanted, scope) end), scope)

    local class = string.format("%s %d %d %d %d %s", demands, wanted.gpus, wanted.gpu_shards or 0,
        size_class(wanted.shards), size_class(wanted.limit), tostring(wanted.kept_type))
    local choice = scope.recall(class, function() return choose(wanted, scope, class) end)
    wanted.gres_type, wanted.excluded, wanted.partial = choice.gres_type, choice.excluded, choice.partial
    wanted.class = class
    if scope.nodes then
        placement.check_nodes(scope.nodes, #scope.nodes > max_nodes, choice.gres_type, choice.need)
    end
end

return placement
