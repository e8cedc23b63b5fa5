-- The rule of gpu_mem:auto: from the latest runs of one job name to the size of the next.
--
-- A run is {id =, mib =, outcome =}, and the newest comes last. Its outcome is one of:
--   "done"     it did its work, and `mib` is its peak;
--   "partial"  it used at least `mib`;
--   "failed"   the same, and it may have failed for want of memory that it was refused;
--   "oom"      it ran out of memory, and `mib` is the limit that was too small;
--   "unread"   it stands for runs that a damaged history may have lost.
local sizing = {}

-- Enough runs count that an occasional large one is remembered. A few say less about the next than many, so they get
-- more room. benchmarks/auto_size.py chooses the margins.
sizing.RULE = {runs = 16, margin = 0.12, doubt = 0.1}
-- A CUDA context that no sample met, and what an MPS server takes from the limit.
local UNSEEN_MIB = 576
local SEVERITY = {unread = 0, partial = 1, done = 2, failed = 3, oom = 4}

-- The nodes of a job and the tasks of an array count as one run, or a sweep would push out its own largest member.
function sizing.add(runs, run)
    for index, known in ipairs(runs) do
        if known.id == run.id then
            run.mib = math.max(run.mib, known.mib)
            run.outcome = SEVERITY[known.outcome] > SEVERITY[run.outcome] and known.outcome or run.outcome
            table.remove(runs, index)
            break
        end
    end
    runs[#runs + 1] = run
    while #runs > sizing.RULE.runs do
        table.remove(runs, 1)
    end
end

-- Returns the MiB to give, the use that this rests on, and "done" if that is enough. Any other word is the reason
-- to give no less than a job without a history gets.
function sizing.next(runs)
    local most, done, outcome, is_unread = 0, 0, "partial", false
    for _, run in ipairs(runs) do
        most = math.max(most, run.mib)
        done = done + (run.outcome == "done" and 1 or 0)
        outcome = run.outcome ~= "partial" and run.outcome or outcome
        is_unread = is_unread or run.outcome == "unread"
    end
    outcome = is_unread and outcome == "done" and "unread" or outcome
    local room = outcome == "oom" and 0.5 or sizing.RULE.margin + sizing.RULE.doubt / math.max(1, done)
    return math.ceil(most + math.max(most * room, UNSEEN_MIB)), most, outcome
end

return sizing
