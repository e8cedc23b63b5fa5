-- In a federation, a job that was held or requeued reaches the other clusters as its own has rewritten it. This
-- turns it back into a request, which is then checked and placed like any other.
local use = ...
local cluster = use("cluster")
local hold = use("hold")
local hostlist = use("hostlist")
local record = use("record")
local shape = use("shape")
local tres = use("tres")

local MOST_NODES = 2 ^ 17

return function(job, part_list)
    local shard
    for _, item in ipairs(tres.split((job.tres_per_node or "") .. "," .. (job.tres_per_task or ""))) do
        shard = item.name == "shard" and item or shard
    end
    if not shard then
        return
    end
    local request = tres.join(record.items(job, shard, shape.given(job.min_nodes)))
    local others = tres.without(job.tres_per_node, "shard")
    job.tres_per_node = others == "" and request or request .. "," .. others
    job.tres_per_task = tres.without(job.tres_per_task, "shard")
    job.tres_per_socket = job.tres_per_socket:gsub(",?sf1/[^,]*$", "")
    hold.lift(job)
    -- It excludes nodes of its own cluster, and Slurm would refuse their names here.
    cluster.follow_all(part_list)
    job.exc_nodes = cluster.present(hostlist.expand(job.exc_nodes or "", MOST_NODES) or {})
end
