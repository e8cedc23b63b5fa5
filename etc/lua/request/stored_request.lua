-- The request as it is stored in a job, from which the planner, `status` and the job's nodes read it.
--
-- It is the last entry of TresPerSocket, with the count 0. Slurm keeps and shows such an entry and otherwise ignores
-- it, provided that it has no "=", comma or second colon. AdminComment would not do: each start of slurmctld sends that
-- field to slurmdbd again, over whatever was written there after the job's end.
local use = ...
local settings = use("settings")
local tres = use("lib/tres")

local stored_request = {}

-- Slurm does not limit AdminComment, which only an admin or a site's rule can set.
local LONGEST_COMMENT = 65536

-- An AdminComment without its usage records, so that a new job cannot bring a forged one.
function stored_request.strip(comment)
    local beginning = comment:sub(1, LONGEST_COMMENT)
    if not beginning:find("sf1:", 1, true) then
        return comment
    end
    return (" " .. beginning):gsub("%ssf1:%S*", ""):gsub("^%s", "") .. comment:sub(LONGEST_COMMENT + 1)
end

local function format(fraction, nodes)
    local text = string.format("sf1/mode/%s;gpus/%.0f;req_mib/%.0f;limit_mib/%.0f", fraction.mode,
        fraction.gpus * nodes, fraction.shards * settings.shard_mib, fraction.limit * settings.shard_mib)
    if fraction.sm_max then
        text = text .. string.format(";sm_max/%.0f", fraction.sm_max)
    end
    if fraction.weight then
        text = text .. string.format(";weight/%.0f", fraction.weight)
    end
    if fraction.idle_hours then
        text = text .. string.format(";idle_h/%.0f", fraction.idle_hours)
    end
    if fraction.most then
        text = text .. string.format(";retry/%.0f;most_mib/%.0f", fraction.retries, fraction.most * settings.shard_mib)
        if (fraction.most_limit or 0) > fraction.most then
            text = text .. string.format(";most_limit_mib/%.0f", fraction.most_limit * settings.shard_mib)
        end
    end
    if fraction.was then
        text = text .. string.format(";was_mib/%.0f", fraction.was * settings.shard_mib)
    end
    if fraction.first then
        text = text .. string.format(";first_mib/%.0f", fraction.first * settings.shard_mib)
    end
    if fraction.key then
        text = text .. ";key/" .. fraction.key
    end
    if fraction.after then
        text = text .. ";after/" .. fraction.after
    end
    if settings.planner and fraction.gpus > 1 then
        text = text .. string.format(";per_node/%.0f", fraction.gpus)
    end
    -- The model is stored unless the job's GRES type implies it, since the planner and later updates must keep the job
    -- to it. A job that can grow may get another type, so its type does not tell whether it named a model.
    if fraction.model and (fraction.most or not fraction.gres_type) then
        text = text .. ";model/" .. fraction.model
    end
    return text .. ":0"
end

-- Stores the request in the job. Only plain GRES stay in the list, so that no text of the user's can pass for a
-- request.
function stored_request.attach(job, fraction, nodes)
    local entries = {}
    for entry in (job.tres_per_socket or ""):gmatch("[^,]+") do
        entries[#entries + 1] = entry:match("^gres[:/][%w_.:=+-]+$")
    end
    entries[#entries + 1] = format(fraction, nodes)
    job.tres_per_socket = table.concat(entries, ",")
end

-- Divides TresPerSocket into its other entries and the request, if its last entry is one.
function stored_request.detach(list)
    tres.check_length(list)
    local start = list:match("^.*,()") or 1
    start = list:find("sf1/", start, true)
    if not start then
        return list
    end
    return (list:sub(1, start - 1):gsub(",$", "")), list:sub(start)
end

-- The stored keys and their values. The first release stored them in AdminComment, and its jobs may still be queued.
local function keys_of(job)
    local _, request = stored_request.detach(job.tres_per_socket or "")
    local text = request and request:match("^sf1/(.*):0$")
        or (" " .. (job.admin_comment or ""):sub(1, LONGEST_COMMENT)):match("%ssf1:(%S*)")
    local keys = {}
    for key, value in (text or ""):gmatch("%f[%w_]([%w_]+)[/=]([^;]*)") do
        keys[key] = value
    end
    return keys
end

-- The stored request as the items of a --gres that would ask for it. `shard` is the job's item of shards, which is all
-- that is known of a job without a stored request.
function stored_request.items(job, shard, nodes)
    local keys = keys_of(job)
    if not keys.req_mib then
        return {shard}
    end
    local gres_type = tres.type_and_count(shard)
    local model = keys.model
        or not keys.most_mib and (settings.types[gres_type or ""] or {model = gres_type}).model or nil
    local gpus = tonumber(keys.per_node or "") or math.ceil((tonumber(keys.gpus or "") or 1) / math.max(1, nodes or 1))
    return tres.split(table.concat({
        tres.bare("gpu", model, gpus), settings.memory_name .. ":" .. keys.req_mib .. "M",
        keys.mode == "sm" and "mode:sm" or "",
        (keys.limit_mib or keys.req_mib) ~= keys.req_mib and "gpu_mem_limit:" .. keys.limit_mib .. "M" or "",
        keys.sm_max and "gpu_sm:" .. keys.sm_max or "", keys.weight and "gpu_weight:" .. keys.weight or "",
        keys.idle_h and "gpu_idle:" .. keys.idle_h or "", keys.retry and "gpu_retry:" .. keys.retry or "",
    }, ","))
end

local function in_shards(mib)
    return tonumber(mib or "") and math.ceil(tonumber(mib) / settings.shard_mib)
end

-- What a job's stored request says of where it may run and how it may grow, with sizes in shards. A job without one is
-- in the default mode.
function stored_request.parse(job)
    local keys = keys_of(job)
    local shards, limit = in_shards(keys.req_mib) or 0, in_shards(keys.limit_mib) or 0
    return {
        mode = keys.mode or "timeslice", shards = shards, limit = math.max(shards, limit),
        ceiling = limit > shards or nil, weight = keys.weight, model = keys.model, after = keys.after,
        gpus = tonumber(keys.per_node or "") or 1, total_gpus = tonumber(keys.gpus or "") or 1,
        retries = tonumber(keys.retry or ""), most = in_shards(keys.most_mib), was = in_shards(keys.was_mib),
        first = in_shards(keys.first_mib), most_limit = in_shards(keys.most_limit_mib), key = keys.key,
    }
end

return stored_request
