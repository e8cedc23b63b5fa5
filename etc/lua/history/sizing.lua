-- The rule that turns a job's earlier runs into its next size. slurm_fraction/core/headroom.py is the same rule for
-- `report` and `why`, and explains the outcomes. tests/data/sizing_cases.txt tests both.
--
-- A run has an `id`, an `outcome`, the `mib` that it used, the `had_mib` that it was given, its `seconds`, the times at
-- which it was `submitted` and `ended`, and perhaps a `bound_mib` that its peak cannot have passed. Runs that were all
-- submitted before any of them had ended, such as an array, a sweep or the nodes of one job, are merged into one round,
-- which has the same fields.
local sizing = {}

-- A job that can be retried is sized by its recent rounds, and any other by all that are kept. A few rounds say less
-- about the next than many, so they get more room. benchmarks/auto_size.py chooses the figures of RULE.
local ROUNDS = 16
local RULE = {recent = 4, margin_pct = 4, doubt_pct = 40}
-- The room above the peak of a single run, and the further room for a job that cannot be retried.
local HEADROOM_PCT, CARE_PCT = 15, 15
-- The least room above a peak: a CUDA context that fell between two samples, and what an MPS server takes from the
-- limit.
local UNSEEN_MIB = 576
-- A run that used FULL_PCT of its size has filled it. One that uses FOLLOWS_PCT of each size may take whatever it gets.
local FULL_PCT, FOLLOWS_PCT = 88, 70
-- A run of at least this length counts as real work, and not as a short test of the job.
sizing.LONG_S = 600
-- Up to TESTS short runs do not size a job whose time limit is at least LONG_LIMIT_S, and FAR_LONGER times their
-- length.
local TESTS, LONG_LIMIT_S, FAR_LONGER = 4, 3600, 100

local SEVERITY = {unread = 0, partial = 0, bounded = 0, done = 0, full = 1, evicted = 2, unsure = 3, failed = 4}
local FINISHED, REFUSED = {done = true, bounded = true, full = true}, {oom = true, earlier = true}

function sizing.is_outcome(word)
    return SEVERITY[word] ~= nil or REFUSED[word] ~= nil
end

local function with_room(mib, room_pct, step_mib)
    return math.ceil(math.max(mib * (100 + room_pct), (mib + UNSEEN_MIB) * 100) / (100 * step_mib)) * step_mib
end

-- Returns `changes`, completed with the other fields of `run`.
local function changed(run, changes)
    for key, value in pairs(run) do
        changes[key] = changes[key] or value
    end
    return changes
end

local function is_worse(run, known)
    local severity = SEVERITY[run.outcome]
    if severity ~= SEVERITY[known.outcome] then
        return severity > SEVERITY[known.outcome]
    end
    local field = severity > 0 and "had_mib" or "mib"
    return run[field] > known[field]
end

-- Merges a run into the round `known`.
local function joined(known, run)
    local worst = is_worse(run, known) and run or known
    local outcome, both = worst.outcome, {[known.outcome] = true, [run.outcome] = true}
    if outcome == "partial" or outcome == "bounded" then
        -- One run's bound says nothing of another run, so a round is "bounded" only if every run in it has a bound.
        outcome = both.done and "done" or both.partial and "partial" or outcome
    end
    return {
        id = known.id, outcome = outcome, bound_mib = math.max(known.bound_mib or 0, run.bound_mib or 0),
        mib = math.max(known.mib, run.mib), had_mib = worst.had_mib,
        seconds = math.max(known.seconds, run.seconds), ended = math.min(known.ended, run.ended),
    }
end

-- Whether a run took the same large part of its size as the last one took of another size, as JAX does.
local function follows_its_size(last, run)
    local is_done = run.outcome == "done" or run.outcome == "bounded"
    if not is_done or not FINISHED[last.outcome] or last.had_mib == 0 or run.had_mib == 0 then
        return false
    end
    local is_same_part = math.abs(run.mib * last.had_mib - last.mib * run.had_mib) * 200 <= run.had_mib * last.had_mib
    local is_resized = math.abs(run.had_mib - last.had_mib) * 10 >= run.had_mib
    local is_large = run.mib * 100 >= run.had_mib * FOLLOWS_PCT
    return is_same_part and is_large and (is_resized or last.outcome == "full")
end

-- Adds a run to `runs`, which holds the latest rounds, oldest first, and after them the largest refusal that no later
-- run has disproved. The tables of earlier runs are never changed.
function sizing.add(runs, run)
    local refusal = runs[1] and REFUSED[runs[#runs].outcome] and table.remove(runs) or nil
    if REFUSED[run.outcome] then
        runs[#runs + 1] = refusal and refusal.had_mib > run.had_mib and refusal or run
        return
    end
    if refusal and FINISHED[run.outcome] then
        if run.id == refusal.id and run.had_mib > refusal.had_mib then
            run, refusal = changed(run, {mib = math.max(run.mib, refusal.mib)}), nil
        elseif run.submitted >= refusal.ended then
            refusal = refusal.outcome == "oom" and changed(refusal, {outcome = "earlier", ended = run.ended}) or nil
        end
    end
    local last = runs[#runs]
    if last and run.submitted < last.ended then
        runs[#runs] = joined(last, run)
    else
        runs[#runs + 1] = last and follows_its_size(last, run) and changed(run, {outcome = "full"}) or run
    end
    while #runs > ROUNDS do
        table.remove(runs, 1)
    end
    runs[#runs + 1] = refusal
end

local function is_filled(run)
    return run.had_mib * FULL_PCT <= run.mib * 100 and run.mib <= run.had_mib
end

-- Whether an earlier run used nearly `mib` and still left room, which shows that the program does not take whatever it
-- gets.
local function has_left_room(runs, mib)
    for _, run in ipairs(runs) do
        if run.outcome == "done" and not is_filled(run) and run.mib * 5 >= mib * 4 then
            return true
        end
    end
    return false
end

-- The size for a run of which only a bound is known, or 0. The room above a bound never shrinks, since the next run's
-- bound would then be too near its size to count.
local function for_bound(run, can_retry)
    if (run.bound_mib or 0) == 0 then
        return 0
    end
    local careful_mib = math.min(with_room(run.bound_mib, HEADROOM_PCT + CARE_PCT, 1024), run.had_mib)
    return math.max(with_room(run.bound_mib, HEADROOM_PCT, 1024), can_retry and 0 or careful_mib)
end

-- Returns the size that one round calls for, and whether that is a size which the round filled.
local function need_of(run, runs, fit_mib, is_alone)
    if run.outcome == "evicted" then
        return math.max(fit_mib, run.had_mib), false
    elseif run.outcome == "full" and run.mib <= run.had_mib then
        return run.had_mib, true
    elseif is_filled(run) and not has_left_room(runs, run.mib) then
        return run.had_mib, true
    end
    local is_good_fit = is_alone and run.mib <= run.had_mib and fit_mib * 10 > run.had_mib * 9
    return is_good_fit and run.had_mib or fit_mib, false
end

local function survey(runs)
    local seen = {finished = 0}
    for _, run in ipairs(runs) do
        if REFUSED[run.outcome] then
            seen.refusal = run
        else
            seen.is_unread = seen.is_unread or run.outcome == "unread"
            if run.outcome ~= "partial" and run.outcome ~= "unread" then
                seen.before, seen.last = seen.last, run
            end
        end
        if FINISHED[run.outcome] then
            seen.finished, seen.longest_s = seen.finished + 1, math.max(seen.longest_s or 0, run.seconds)
        end
    end
    return seen
end

-- The index of the oldest round that counts as recent. Only finished rounds of a known size and a usual length push out
-- older ones, so short tests do not.
local function first_recent(runs, longest_s)
    local count = 0
    for index = #runs, 1, -1 do
        local run = runs[index]
        if FINISHED[run.outcome] and run.had_mib > 0 and run.seconds * 10 >= longest_s then
            count = count + 1
        end
        if count == RULE.recent then
            return index
        end
    end
    return 1
end

-- Whether the last two runs failed without growing. Where refusals are not logged, a job that is too small would
-- otherwise get the same size for ever.
local function keeps_failing(before, last)
    return before and before.outcome == "failed" and last.outcome == "failed"
        and 0 < last.had_mib and last.had_mib <= before.had_mib
end

local function size(mib, reason, figure_mib, is_enough)
    return {mib = mib, reason = reason, figure_mib = figure_mib, is_enough = is_enough}
end

-- Returns the next size as `mib`, with a `reason` and the `figure_mib` that the reason quotes. `runs` are as `add`
-- keeps them. Unless the result `is_enough`, its `mib` is only a lower bound.
function sizing.next(runs, can_retry, time_limit_s)
    local seen = survey(runs)
    local is_alone, longest_s = seen.finished <= 1, seen.longest_s or sizing.LONG_S
    local room_pct = is_alone and HEADROOM_PCT or RULE.margin_pct + math.floor(RULE.doubt_pct / seen.finished)
    room_pct = math.min(room_pct, HEADROOM_PCT) + (can_retry and 0 or CARE_PCT)
    local step_mib = is_alone and 1024 or 256

    local mib, used, bound, is_kept = 0, 0, 0, false
    for index = can_retry and first_recent(runs, longest_s) or 1, #runs do
        local run = runs[index]
        if not REFUSED[run.outcome] then
            used, bound = math.max(used, run.mib), math.max(bound, run.bound_mib or 0)
            local floor_mib = for_bound(run, can_retry)
            local fit_mib = math.max(with_room(run.mib, room_pct, step_mib), floor_mib)
            local need, keeps = need_of(run, runs, fit_mib, is_alone and can_retry)
            if floor_mib > need then
                need, keeps = floor_mib, false
            end
            if need > mib or (need == mib and keeps) then
                mib, is_kept = need, keeps
            end
        end
    end

    local refusal, last = seen.refusal, seen.last
    if refusal then
        local fit_mib = refusal.mib > 0 and with_room(refusal.mib, HEADROOM_PCT, 1024) or 0
        return size(math.max(mib, 2 * refusal.had_mib, fit_mib), refusal.outcome, refusal.had_mib, can_retry)
    elseif keeps_failing(seen.before, last) then
        return size(math.max(mib, 2 * last.had_mib), "failing", last.had_mib, false)
    elseif last and (last.outcome == "failed" or last.outcome == "unsure") then
        return size(math.max(mib, last.had_mib), last.outcome, used, false)
    elseif seen.is_unread or not last then
        return size(mib, seen.is_unread and "unread" or "partial", used, false)
    end
    local is_far_longer = time_limit_s >= math.max(LONG_LIMIT_S, FAR_LONGER * longest_s)
    if longest_s < sizing.LONG_S and is_far_longer and not (can_retry and seen.finished > TESTS) then
        return size(mib, "brief", used, false)
    elseif is_kept then
        return size(mib, "full", mib, true)
    end
    return bound > used and size(mib, "bounded", bound, true) or size(mib, "done", used, true)
end

return sizing
