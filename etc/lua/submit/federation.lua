-- In a federation, a job that was held or requeued reaches the other clusters as its own cluster has rewritten it. This
-- turns it back into a request, which is then checked and placed like any other.
local use = ...
local cluster = use("place/cluster")
local hostlist = use("lib/hostlist")
local job_fields = use("lib/job_fields")
local planner_hold = use("place/planner_hold")
local refuse = use("lib/refusal").raise
local stored_request = use("request/stored_request")
local tres = use("lib/tres")

local MOST_NODES, LONGEST_LIST = 2 ^ 17, 2 ^ 20

return function(job, part_list)
    local shard
    for _, item in ipairs(tres.split((job.tres_per_node or "") .. "," .. (job.tres_per_task or ""))) do
        shard = item.name == "shard" and item or shard
    end
    if not shard then
        return
    end
    local request = tres.join(stored_request.items(job, shard, job_fields.given(job.min_nodes)))
    local others = tres.without(job.tres_per_node, "shard")
    job.tres_per_node = others == "" and request or request .. "," .. others
    job.tres_per_task = tres.without(job.tres_per_task, "shard")
    job.tres_per_socket = stored_request.detach(job.tres_per_socket)
    planner_hold.lift(job)
    -- The job excludes nodes of its own cluster, and Slurm would refuse their names here.
    local list = job.exc_nodes or ""
    local excluded = #list <= LONGEST_LIST and hostlist.expand(list, MOST_NODES)
    if not excluded then
        refuse("the job's list of excluded nodes is too long or malformed, so this cluster cannot honour it")
    end
    cluster.follow_all(part_list)
    job.exc_nodes = cluster.present(excluded)
end
