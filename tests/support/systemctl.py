"""Stands in for systemctl on one host of a sandbox, with the verbs that Ansible uses.

Usage: systemctl.py SANDBOX HOST ARGUMENT...

The daemons are the real ones, and ours run their unit's own ExecStart.
SANDBOX/HOST/enter starts a command on the host.
"""

import dataclasses
import shlex
import sys
from pathlib import Path

from slurm_fraction.sandbox import services, supervisor
from slurm_fraction.sandbox.layout import Sandbox

sandbox, host = Sandbox.open(Path(sys.argv[1])), sys.argv[2]
verb, *units = (word for word in sys.argv[3:] if not word.startswith("-"))
if verb == "daemon-reload":
    sys.exit()
unit, home = units[0].removesuffix(".service"), sandbox.root / host
kind = unit.removeprefix("slurm-fraction-")
name = f"{kind}-{host}" if kind in ("agent", "slurmd") else kind
file, enabled = home / "units" / f"{unit}.service", home / f"{unit}.enabled"

if verb == "show":
    print(f"LoadState={'loaded' if kind == unit or file.exists() else 'not-found'}")
    print(f"ActiveState={'active' if name in supervisor.running(sandbox) else 'inactive'}")
    sys.exit()
if verb == "is-enabled":
    print("enabled" if enabled.exists() else "disabled")
    sys.exit(not enabled.exists())
if verb not in ("enable", "disable", "start", "stop", "restart"):
    sys.exit(f"the stand-in cannot {verb}")
if (home / f"{unit}.broken").exists():
    sys.exit(f"Job for {unit}.service failed")

with (sandbox.root / "systemctl.log").open("a") as log:
    print(verb, name, file=log)
if verb == "enable":
    enabled.touch()
if verb == "disable":
    enabled.unlink()
if verb in ("stop", "restart"):
    supervisor.stop(sandbox, name)
if verb in ("start", "restart"):
    service = services.define(sandbox, name)
    argv = service.argv
    if kind != unit:
        argv = shlex.split(file.read_text().partition("\nExecStart=")[2].splitlines()[0])
        argv += ["--node", host] * (kind == "agent")
    supervisor.start(sandbox, dataclasses.replace(service, argv=[str(home / "enter"), *argv]))
    services.start(sandbox, name)
