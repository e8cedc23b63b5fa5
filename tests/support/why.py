"""Asking `why`."""

import json


def why(c, job, **how):
    return json.loads(c.out("slurm-fraction", "why", "--json", job, **how))
