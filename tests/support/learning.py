"""Runs that end on a made-up site, as `gpu_mem:auto`, `report` and `why` each hear of them."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

from slurm_fraction.core.request import Request
from slurm_fraction.node.publish.ended_runs import word_for
from slurm_fraction.node.publish.tally import Tally
from slurm_fraction.node.state.part import Run
from slurm_fraction.slurm.db.past_runs import PastRun
from slurm_fraction.usage.report.figures.totals import Summary
from slurm_fraction.usage.why import ended
from support.lua import OWNER, submitted
from support.parts import part
from support.reports import source_of

BATCH = {"script": "#!/bin/sh\ntrue\n", "requeue": 1, "user_id": OWNER}
_OWN_KEYS = ("refusals", "after_refusal_s", "retry_mib", "no_retry")


def key_of(name):
    """As version 0.1.0 filed a name."""
    key = 0
    for byte in name.encode()[:200]:
        key = (key * 257 + byte) % 17592186044399
    return key


class Story:
    """One user's jobs. Each is submitted after the one before has ended, unless it says otherwise."""

    def __init__(self, site):
        self.site, self._ids, self._now = site, itertools.count(1), 1_800_000_000
        self._last, self._rows = None, []

    def offer(self, name="train", **job):
        """The MiB that auto gives, and what it says."""
        done = self.site.submit("gpu_mem:auto", **{**BATCH, "name": name, **job})
        return submitted(done.accepted()).req_mib, done.message

    def size(self, name="train", **job):
        return self.offer(name, **job)[0]

    def key(self, name, **job):
        accepted = self.site.submit("gpu_mem:2G", **{**BATCH, "name": name, **job}).accepted()
        return submitted(accepted).request.history_key

    def ran(
        self, had, peak, state="COMPLETED", seconds=5, name="train", comment=None, how="later", **figures
    ):
        """`how` may also be `together` with the run before, or `again` as the same job."""
        last, now = self._last, self._now
        job_id = last.job_id if how == "again" else next(self._ids)
        restarts = last.restart_count + 1 if how == "again" else 0
        submit = last.submit_time if how == "together" else now
        self._last = run = Run(job_id, str(job_id), now + 1, restarts, ("n1",), submit)
        self._now = end = now + 1 + seconds
        figures = {"refusals": 0, "oom": bool(figures.get("refusals")), **figures}
        request = Request(history_key=self.key(name, comment=comment))
        used = part(run, req_mib=had, limit_mib=had, peak_mib=peak, uid=OWNER, request=request)
        used = replace(used, **figures)
        if word := word_for(used, SimpleNamespace(state=state, submit=submit, end=end)):
            assert "noted" in self.site.submit(uid=0, comment=word).refusal()
        record = Tally.of_part(used).record(used)
        record = record.plus(**{key: figures.get(key) for key in _OWN_KEYS if record.text(key) is None})
        self._rows.append(f"{job_id}|{name}|alice|{state}|{submit}|{run.start_time}|{end}|{record}")

    def usages(self):
        saved = "\n".join(["JobID|JobName|User|State|Submit|Start|End|AdminComment", *self._rows, ""])
        return list(source_of(saved))

    def by_name(self):
        summary = Summary("name", min_mib=1024)
        summary.take(self.usages())
        (group,) = summary.groups
        return group

    def why(self, at=-1):
        usage = self.usages()[at]
        run = PastRun(
            usage.job_id, int(usage.job_id), str(OWNER), usage.state, exit_code="1:0", start=usage.start
        )
        return ended.explain(run, usage)
