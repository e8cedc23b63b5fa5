"""A cluster's true history, what each job truly owes, and the rows that sacct would print of it.

Nothing here uses the product's code, so the two cannot share a mistake.
"""

from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

HOUR, DAY = 3600, 86400
SHARD_MIB = 256


@dataclass(frozen=True)
class Card:
    type: str
    model: str
    #: What it offers to fractions, or 0 for a MIG slice.
    shards: int
    part: float = 1


H100, A100, T4 = Card("h100", "h100", 310), Card("a100", "a100", 155), Card("t4", "t4", 62)
SMALL_SLICE, LARGE_SLICE = Card("h100_1g.10gb", "h100", 0, 1 / 7), Card("3g.40gb", "h100", 0, 3 / 7)
NODES = {"h1": H100, "h2": H100, "a1": A100, "a2": A100, "t1": T4, "t2": T4}
NODES |= {"m1": SMALL_SLICE, "m2": LARGE_SLICE}
PRICES = {"h100": 2.5, "a100": 1.25, "t4": 0.4}
MODELS = "models: {h100: {memory: 80G}, a100: {memory: 40G}, t4: {memory: 16G}}\nseveral_gpus: true\n"
NODE_MODELS = "nodes:\n" + "".join(f"  - {{names: {n}, model: {card.model}}}\n" for n, card in NODES.items())
#: How many shards a GPU had before slurm-fraction came.
OLD_SHARDS = 8
ACCOUNTS = ("bio", "chem", "physics")
HOSTILE_NAMES = ("a|b", "x\n9|mallory|bio", "\n|||\n", '"', "JobID|User")


@dataclass
class Run:
    """One row of slurmdbd. After a resize, `start` is still the run's and `submit` is the resize."""

    job_id: str
    account: str
    name: str
    submit: int
    start: int
    end: int
    state: str
    nodes: list
    gpus_per_node: int
    #: On each GPU. 0 for whole GPUs.
    shards: int
    suspended: int = 0
    is_old: bool = False
    comment: str = ""

    def cost(self, since, until):
        seconds = max(min(self.end, until) - max(self.submit, self.start, since), 0)
        rate = 0
        for card in (NODES[node] for node in self.nodes):
            share = self.shards / (OLD_SHARDS if self.is_old else card.shards) if self.shards else card.part
            rate += self.gpus_per_node * share * PRICES[card.model]
        return rate * seconds / HOUR

    def tres(self, typed):
        gres, each = ("shard", self.shards) if self.shards else ("gpu", 1)
        counts = {"": 0}
        for node in self.nodes:
            for kind in ("", f":{NODES[node].type}")[: 1 + typed]:
                counts[kind] = counts.get(kind, 0) + each * self.gpus_per_node
        items = [f"gres/{gres}{kind}={count}" for kind, count in counts.items() if count]
        return ",".join(["billing=4", "cpu=4", *items, "mem=16G", f"node={len(self.nodes)}"])


def _record(run, first, restarts):
    """As the agent would have written it for a run whose first row is `first`."""
    mib, nodes = run.shards * SHARD_MIB, len(first.nodes)
    text = f"mode=timeslice;cap=hard;gpus={nodes * run.gpus_per_node};req_mib={mib};limit_mib={mib}"
    text += f";peak_mib={mib // 2};avg_mib={mib // 4};sm_pct=10;end=ok"
    text += f";gpu_mib={max(NODES[node].shards for node in first.nodes) * SHARD_MIB}"
    text += f";nodes={nodes}" * (nodes > 1) + f";run={run.start}" + f";restarts={restarts}" * (restarts > 0)
    return text + f";resized={nodes},{len(run.nodes)}" * (run is not first)


def _job(rng, job_id, submit, *, typed, is_old):
    account, name = rng.choice(ACCOUNTS), rng.choice(("train", "eval", *HOSTILE_NAMES))
    is_whole, gpus = rng.random() < 0.3, rng.choice((1, 1, 1, 2, 3))
    # Without types, nothing in a file shows that a GPU was a MIG slice.
    pool = [node for node, card in NODES.items() if card.shards or (is_whole and typed)]
    count, shards, runs, carried = rng.choice((1, 1, 1, 2)), 0, [], ""
    if is_whole and count > 1 and not typed:
        gpus = 1  # Only types could show how more GPUs than nodes were divided among the nodes.
    last = 0 if is_old else rng.choice((0, 0, 0, 1, 2))
    for restarts in range(last + 1):
        nodes = sorted(rng.sample(pool, count))
        most = OLD_SHARDS if is_old else min(NODES[node].shards for node in nodes)
        # A retry runs at twice the size.
        shards = 0 if is_whole else min(shards * rng.choice((1, 2)) or rng.randint(4, most), most)
        start = submit + rng.randrange(1, 2 * HOUR)
        end = start + rng.randrange(60, rng.choice((HOUR, DAY) if is_old else (HOUR, DAY, 9 * DAY)))
        state = rng.choice(("REQUEUED", "NODE_FAIL", "PREEMPTED"))
        if restarts == last:
            state = rng.choice(("COMPLETED", "COMPLETED", "FAILED", "TIMEOUT", "CANCELLED by 0", "NODE_FAIL"))
        first = run = Run(
            job_id, account, name, submit, start, end, state, nodes, gpus, shards, is_old=is_old
        )
        if count > 1 and rng.random() < 0.3:
            first.end, first.state = rng.randrange(start + 1, end), "RESIZING"
            run = Run(job_id, account, name, first.end, start, end, state, nodes[:1], gpus, shards, 0, is_old)
            runs.append(first)
        elif rng.random() < 0.15:
            run.suspended = rng.choice((HOUR, rng.randrange(end - start))) % (end - start)
        fate = rng.random()
        if shards and not is_old and state != "NODE_FAIL" and fate > 0.1:
            record = _record(run, first, restarts)
            if fate < 0.2:
                run.comment = f"sf1:{record[: rng.randrange(5, 60)]}"
            elif restarts < last and fate < 0.5:
                carried += f"sf1-earlier:{record} "
            else:
                run.comment = f"sf1:{record}"
        runs.append(run)
        submit = end
    runs[-1].comment = (carried + runs[-1].comment).strip()
    return runs


def generate(rng, since, until, *, typed, installed):
    """Jobs that are submitted in this time. Those before `installed` have the site's own shards."""
    trial = Run("99", "bio", "trial", installed, installed, installed + 60, "COMPLETED", ["h1"], 1, 4)
    trial.comment = f"sf1:{_record(trial, trial, 0)}"
    runs, submit, number = [trial], since, 100
    while (submit := submit + rng.randrange(12 * HOUR)) < until:
        number += 3
        if installed - 2 * DAY < submit < installed:
            continue  # configure changes no shards under a running job.
        ids = rng.choice(
            ([f"{number}"],) * 4 + ([f"{number}_1", f"{number}_2"], [f"{number}+0", f"{number}+1"])
        )
        for job_id in ids:
            runs += _job(rng, job_id, submit, typed=typed, is_old=submit < installed)
    return runs


def export(runs, columns, since, now, *, zone, typed, delimiter, with_names):
    """What `sacct -aXDP -S since` prints at the moment `now`. Times are Unix seconds if `zone` is None."""

    def moment(at):
        return str(at) if zone is None else f"{datetime.fromtimestamp(at, ZoneInfo(zone)):%Y-%m-%dT%H:%M:%S}"

    columns = [column for column in columns if with_names or column != "JobName"]
    lines = [columns]
    for run in sorted(runs, key=lambda run: (run.submit, run.job_id)):
        if run.submit > now or run.end < since:
            continue
        has_started, has_ended = run.start <= now, run.end <= now
        suspended = run.suspended if has_ended else 0
        values = {
            "JobID": run.job_id,
            "JobName": run.name,
            "User": f"{run.account}-user",
            "Account": run.account,
            "Cluster": "oracle",
            "Partition": "gpu",
            "NodeList": ",".join(run.nodes) if has_started else "None assigned",
            "State": run.state if has_ended else "RUNNING" if has_started else "PENDING",
            "Submit": moment(run.submit),
            "Start": moment(run.start) if has_started else "Unknown",
            "End": moment(run.end) if has_ended else "Unknown",
            "ElapsedRaw": str(max(min(run.end, now) - run.start - suspended, 0)),
            "Suspended": f"{suspended // DAY}-{suspended // HOUR % 24:02}:{suspended // 60 % 60:02}:"
            f"{suspended % 60:02}".removeprefix("0-"),
            "AllocTRES": run.tres(typed) if has_started else "",
            "SystemComment": run.comment if has_ended else "",
        }
        lines.append([values.get(column, "") for column in columns])
    return "".join(delimiter.join(line) + "\n" for line in lines)
