"""`python -m slurm_fraction.site.check NODE`, which node/health_check.py runs as nobody."""

import json
import sys

from slurm_fraction.site.check import suite

if __name__ == "__main__":
    report = suite.run(suite.live_slurm_conf(), node_only=True, node_name=sys.argv[1])
    print(json.dumps({"text": report.as_text(), "fault": report.fault, "conclusive": report.conclusive}))
