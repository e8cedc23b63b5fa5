-- Writes a placed fraction into the job's GRES, so that each GPU's part lies on one GPU.
local use = ...
local refuse = use("refusal").raise
local settings = use("settings")
local tres = use("tres")

local layout = {}

function layout.check(fraction)
    if fraction.gpus == 1 then
        return
    elseif fraction.mode == "sm" then
        refuse("%s: mode:sm serves one GPU per node; use mode:timeslice, or one GPU on each of several nodes",
            fraction.said.gpus)
    elseif not settings.planner then
        refuse("%s: fractions of several GPUs on one node need Slurm 23.11 or later; use one GPU on each of "
            .. "several nodes (--nodes), or whole GPUs", fraction.said.gpus)
    end
end

-- `rest` holds the items of each field that are not ours. Returns notes for the user.
function layout.apply(job, fraction, rest)
    table.insert(rest.tres_per_node, 1, tres.item("shard", fraction.gres_type, fraction.shards))
    for _, field in ipairs(tres.FIELDS) do
        if job[field] or #rest[field] > 0 then
            job[field] = tres.join(rest[field])
        end
    end
    return {}
end

return layout
