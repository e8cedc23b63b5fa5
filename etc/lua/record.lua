-- The request record in AdminComment: a valid usage record whose usage is not yet known.
local use = ...
local settings = use("settings")

local record = {}

-- A comment with its records taken out, and the rest as it was.
function record.strip(comment)
    return ((" " .. comment):gsub("%ssf1:%S*", ""):gsub("^%s", ""))
end

function record.format(fraction, nodes)
    local text = string.format(
        "sf1:mode=%s;cap=na;gpus=%.0f;req_mib=%.0f;limit_mib=%.0f;peak_mib=na;avg_mib=na;sm_pct=na",
        fraction.mode, fraction.gpus * nodes, fraction.shards * settings.shard_mib,
        fraction.limit * settings.shard_mib)
    if fraction.sm_max then
        text = text .. string.format(";sm_max=%.0f", fraction.sm_max)
    end
    if fraction.weight then
        text = text .. string.format(";weight=%.0f", fraction.weight)
    end
    if settings.planner and fraction.gpus > 1 then
        text = text .. string.format(";per_node=%.0f", fraction.gpus)
    end
    -- Where no GRES type holds the job to its model, the planner does, or exclusions that an update must restore.
    if fraction.model and not fraction.gres_type then
        text = text .. ";model=" .. fraction.model
    end
    return text
end

-- What a record says of where its job may run. A job without a record is in the default mode.
function record.parse(comment)
    local keys = {}
    for key, value in ((" " .. (comment or "")):match("%ssf1:(%S*)") or ""):gmatch("([%w_]+)=([^;]*)") do
        keys[key] = value
    end
    local shards = math.ceil((tonumber(keys.req_mib or "") or 0) / settings.shard_mib)
    local limit = math.ceil((tonumber(keys.limit_mib or "") or 0) / settings.shard_mib)
    return {
        mode = keys.mode or "timeslice", shards = shards, limit = math.max(shards, limit),
        ceiling = limit > shards or nil, weight = keys.weight, model = keys.model,
        gpus = tonumber(keys.per_node or "") or 1,
    }
end

return record
