"""What must hold of a node. The numbers are those of the promises in docs/architecture.md."""

from slurm_fraction.node.state.part import End

#: These never excuse anything but a record's `end`.
HARMLESS = {"no prolog", "no epilog"}


class Broken(AssertionError):
    """A promise does not hold."""


def promise(holds, broken):
    if not holds:
        raise Broken(broken)


def _working(node):
    return [run for run in node.slurm.holding() if run.is_working and run.is_on]


def _started_unseen(whole):
    """A whole-GPU job does not wait long for slurmctld or the agent, and may then run without a claim."""
    troubles = whole.troubles_at_start
    return "slurmctld" in troubles or ("no prolog" in troubles and troubles & {"agent", "frozen"})


def check_after_each_turn(node):
    promise(not node.bugs, "the agent has logged a bug")
    working = _working(node)
    for run in working:
        if run.job.request:
            _check_fraction(node, run, [other for other in working if other.gpu == run.gpu])
        elif not _started_unseen(run):
            promise(not node.driver.gpus[run.gpu].trial_client, f"2: {run} met a trial client")


def _check_fraction(node, run, on_its_gpu):
    job = run.job
    promise(f"_REQUEST_MIB={run.mib}\n" in run.told, f"3: {run} was told another size")
    promise(node.mps.limits.get(job.id) == run.mib, f"3: {run} runs without its limit in MPS")
    if node.has_caps:
        cap = node.kernel.caps.get(node.kernel.cgroup(job.id), {}).get(f"GPU-{run.gpu}")
        promise(cap and cap.hard_mib == run.mib, f"3: {run} runs without its cap")
    for other in on_its_gpu:
        if other.job.request:
            promise(other.job.request.mode is job.request.mode, f"4: {run} shares with {other}")
        else:
            promise(_started_unseen(other), f"2: {run} shares with the whole-GPU {other}")


def check_after_repairs(node):
    for run in _working(node):
        promise(not run.job.request or node.mps.daemons[run.job.id].alive(), f"{run} has no MPS daemon")


def leftovers(node):
    files = [*node.paths.run_dir.glob("*/*"), *node.paths.state_dir.glob("[or]*/*")]
    return [*node.slurm.holding(), *node.agent.ledger.jobs(), *node.mps.daemons, *node.kernel.caps, *files]


def check_at_the_end(node, runs):
    promise(not leftovers(node), f"left behind: {leftovers(node)}")
    parts = {(part.run.job_id, part.run.restart_count): part for part in node.agent.spool.parts()}
    for run in runs:
        promise(run.has_worked or not run.troubles <= HARMLESS, f"5: {run} was refused for no reason")
        if run.has_worked and (run.job.request or run.troubles <= {*HARMLESS, "stopped"}):
            part = parts.get((run.job.id, run.restart_count))
            promise(part, f"6: {run} has no record")
            promise(part.req_mib == run.mib, f"6: the record of {run} has another size")
            if run.job.request:
                _check_record(run, part)


def _check_record(run, part):
    promise(part.peak_mib in (None, run.peak_mib), f"9: {run} has a wrong peak, {part.peak_mib}")
    promise(part.refusals != 0 or "unwatched" not in run.troubles, f"9: {run} has a count that nobody saw")
    if not run.troubles & {"agent", "frozen", "slurmctld", "slow", "disk"}:
        promise(not run.got_away, f"3: {run} was not stopped for an offence")
    if not run.troubles <= HARMLESS:
        return
    # A process that no sample has met may be a neighbour's.
    is_measurable = not (run.had_company or "no epilog" in run.troubles)
    promise(part.peak_mib is not None or not is_measurable, f"6: {run} has no peak")
    end = End.OVER_LIMIT if run.stops else End.LOST if "no epilog" in run.troubles else End.OK
    promise(part.end is end, f"6: {run} has ended with {part.end}")
    if run.exit_status and run.job.runs.index(run) < 2:
        promise(run.job.restart_count > run.restart_count, f"{run} was not retried")
        promise(part.retry_mib == 2 * run.mib, f"the record of {run} does not tell of its retry")
