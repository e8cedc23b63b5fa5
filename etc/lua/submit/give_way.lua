-- Keeps an endless supply of long fractions from starving a job that needs one empty GPU, or much of one.
--
-- Spread fractions leave no GPU empty, so that job depends on backfill to keep room for it. Backfill does so only
-- within bf_window, and otherwise starts every later job that fits. A fraction that may run for longer than that
-- therefore gets a dependency on the job, and waits for its turn as it would if it had asked for a whole GPU.
local use = ...
local cluster = use("place/cluster")
local gpu_needs = use("place/gpu_needs")
local job_fields = use("lib/job_fields")
local refusal = use("lib/refusal")
local settings = use("settings")
local stored_request = use("request/stored_request")
local tres = use("lib/tres")

local give_way = {}

local PENDING, RUNNING, NO_VAL = job_fields.PENDING, job_fields.RUNNING, job_fields.NO_VAL
local WHOLE = math.huge
-- slurmctld holds its locks while the queue is read, so a long queue is read less often, and few jobs are judged.
local JOBS_PER_SECOND, MOST_JUDGED = 1000, 8
-- The last reading is not used once the next one is overdue by this much.
local TRUSTED_SECONDS = 60
local found, next_reading = {}, 0

-- Describes a queued or running job: its `size` on each GPU in shards, its `gpus` (on each node, unless `is_total`) and
-- their `type`. Returns nil if it has no GPU.
local function describe(job)
    for _, field in ipairs(tres.FIELDS) do
        for _, item in ipairs(tres.split(job[field])) do
            local gres_type, count = tres.type_and_count(item)
            if (item.name == "gpu" or item.name == "shard") and (count or 0) > 0 then
                local is_whole = item.name == "gpu"
                return {
                    size = is_whole and WHOLE or count,
                    gpus = is_whole and count or stored_request.parse(job).total_gpus,
                    is_total = not is_whole or field == "tres_per_job",
                    type = gres_type, priority = job.priority, submit = job.submit_time, start = job.start_time,
                    qos = job.qos or "", minutes = job.time_limit,
                }
            end
        end
    end
end

local function comes_before(one, other)
    return one.priority > other.priority or (one.priority == other.priority and tonumber(one.id) < tonumber(other.id))
end

-- Returns four things: the running GPU jobs; for each partition and GPU type, the first in line of the jobs that want
-- one GPU and for which backfill keeps no room; the arrays that have a task running; and the number of all jobs.
local function read_queue(jobs)
    local horizon = os.time() + 60 * settings.backfill_minutes
    local running, first, begun, count = {}, {}, {}, 0
    for id, job in pairs(jobs) do
        count = count + 1
        local state = job_fields.state(job)
        local is_overlooked = state == PENDING and job.start_time > horizon and job.priority > 0 and not job.resv_name
        local seen = (state == RUNNING or is_overlooked) and describe(job)
        if seen and state == RUNNING then
            seen.nodes, running[#running + 1], begun[job.array_job_id] = job.nodes, seen, true
        elseif seen and seen.gpus == 1 and job.min_nodes <= 1 then
            seen.id, seen.array, seen.partitions = id, job.array_job_id, job.partition
            local line = seen.partitions .. " " .. (seen.type or "")
            if not first[line] or comes_before(seen, first[line]) then
                first[line] = seen
            end
        end
    end
    return running, first, begun, count
end

-- For each kind of node that a waiting job may use, the number of its `nodes` and of the suitable `gpus` on each.
local function usable_gpus(waiting)
    local usable = {}
    for _, kind in ipairs(settings.kinds) do
        local nodes, gpus = 0, 0
        for name in waiting.partitions:gmatch("[^,]+") do
            nodes = math.max(nodes, kind.partitions[name] or 0)
        end
        for _, group in ipairs(kind.gpus) do
            local is_large = waiting.size == WHOLE and not settings.apart or group.shards >= waiting.size
            gpus = gpus + (is_large and (waiting.type or group.type) == group.type and group.count or 0)
        end
        usable[kind] = nodes * gpus > 0 and {nodes = nodes, gpus = gpus} or nil
    end
    return usable
end

-- Whether each usable node has at least as many jobs as GPUs. A node that is down cannot be told from an idle one.
local function is_all_taken(usable, held)
    local full = {}
    for node, gpus in pairs(held) do
        local kind = cluster.kind_of(node)
        full[kind] = (full[kind] or 0) + (gpus >= usable[kind].gpus and 1 or 0)
    end
    for kind, each in pairs(usable) do
        if (full[kind] or 0) < each.nodes then
            return false
        end
    end
    return true
end

-- Whether later fractions are what keeps the job waiting: one that does not outrank it has passed it, no job of its
-- size has started since it was submitted, and no GPU is empty. Also sets `waiting.outranks`, the QOS whose jobs it
-- outranks, and `waiting.run_long`, the QOS whose jobs outlast bf_window.
local function is_starving(waiting, running)
    local held = {}
    waiting.outranks, waiting.run_long = {}, {}
    for _, job in ipairs(running) do
        job.names = job.names or cluster.expand(job.nodes or "") or {}
        for _, node in ipairs(job.names) do
            if waiting.usable[cluster.kind_of(node) or "none"] then
                if job.size >= waiting.size and job.start > waiting.submit then
                    return false
                elseif job.submit > waiting.submit and job.priority <= waiting.priority then
                    waiting.outranks[job.qos], waiting.outranks[waiting.qos] = true, true
                end
                waiting.run_long[job.qos] = waiting.run_long[job.qos] or job.minutes > settings.backfill_minutes
                held[node] = (held[node] or 0) + job.gpus / (job.is_total and #job.names or 1)
            end
        end
    end
    return next(waiting.outranks) ~= nil and is_all_taken(waiting.usable, held)
end

-- The starving jobs in the order of their turns, and the number of all jobs.
local function find_starving(jobs)
    local running, first, begun, count = read_queue(jobs)
    local line, starving = {}, {}
    for _, waiting in pairs(first) do
        -- An array that has a task running passes that task's GPU on to the next.
        if not (waiting.array > 0 and begun[waiting.array]) then
            line[#line + 1] = waiting
        end
    end
    table.sort(line, comes_before)
    for index = 1, math.min(#line, MOST_JUDGED) do
        local waiting = line[index]
        waiting.usable = usable_gpus(waiting)
        if is_starving(waiting, running) then
            starving[#starving + 1] = waiting
        end
    end
    return starving, count
end

local function is_long(job, scope)
    for _, name in ipairs(scope.partitions or {}) do
        local partition = scope.part_list[name]
        local minutes = job.time_limit ~= NO_VAL and job.time_limit
            or partition.default_time ~= NO_VAL and partition.default_time or partition.max_time
        if minutes > settings.backfill_minutes then
            return true
        end
    end
    return false
end

-- Whether the fraction is smaller than the waiting job, ranks below it, and could run only on nodes that the waiting
-- job could use.
local function competes(job, fraction, scope, waiting)
    for _, kind in ipairs(scope.kinds) do
        if gpu_needs.is_shared(kind) and not waiting.usable[kind] then
            return false
        end
    end
    local qos = job.qos or job.default_qos
    -- A job without a limit of its own may yet get a short one from its QOS.
    if qos and not (waiting.outranks[qos] and (job.time_limit ~= NO_VAL or waiting.run_long[qos])) then
        return false
    end
    local is_alike = not (fraction.gres_type and waiting.type) or fraction.gres_type == waiting.type
    return is_alike and fraction.shards < waiting.size
end

-- Sets the job's dependency and `fraction.after` if it must give way, and then returns a note for the user.
-- `jobs` is Slurm's table of jobs, or nil where that is not safe to read.
function give_way.apply(job, fraction, scope, jobs)
    if not settings.backfill_minutes or job.reservation or not is_long(job, scope) then
        return nil
    end
    if jobs and os.time() >= next_reading then
        local count
        found, count = find_starving(jobs)
        next_reading = os.time() + math.floor(count / JOBS_PER_SECOND)
    end
    local own = job.dependency ~= "0" and job.dependency or ""
    -- Slurm cannot mix "any of these" with "all of these".
    if os.time() - next_reading > TRUSTED_SECONDS or #own > job_fields.LONGEST_LIST or own:find("?", 1, true) then
        return nil
    end
    for _, waiting in ipairs(found) do
        if competes(job, fraction, scope, waiting) then
            -- An array's own id would mean all of its tasks. Slurm passes over a task that does not exist.
            local after = waiting.array > 0 and string.format("after:%s_0:%s_1", waiting.id, waiting.id)
                or "after:" .. waiting.id
            job.dependency, fraction.after = own == "" and after or own .. "," .. after, waiting.id
            return refusal.message("this job waits until job %s has started, which came first and needs more of a "
                .. "GPU; a job that is submitted with a --time of at most %s minutes need not wait",
                waiting.id, settings.backfill_minutes)
        end
    end
end

return give_way
