"""Runs `slurm-fraction configure` on the controller, and returns the files that the other hosts need.

state: present installs; restored gives the site its own files back; absent then deletes fraction/.
"""

from __future__ import annotations

import base64
import hashlib
import json
import re
import stat
import tempfile
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

PROGRAM = Path("/usr/bin/slurm-fraction")
HEADER = "# Written by the Ansible role slurm_fraction, from slurm_fraction_settings.\n"
LUA_SCRIPTS = ("job_submit.lua", "cli_filter.lua")


def packed(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    return {
        "content": base64.b64encode(path.read_bytes()).decode(),
        "mode": stat.S_IMODE(path.stat().st_mode),
    }


def files_under(directory: Path) -> list[Path]:
    return sorted(path.relative_to(directory) for path in directory.rglob("*") if path.is_file())


def site_files(conf_dir: Path, output: Path) -> set[Path]:
    """Where the site's files live that `configure --output` has copied."""
    found = {conf_dir / name for name in LUA_SCRIPTS}
    for copy in files_under(output):
        if copy.parts[0] != "fraction" and copy.suffix != ".diff":
            found.add(Path("/", *copy.parts[1:]) if copy.parts[0] == "elsewhere" else conf_dir / copy)
    return found


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest() + "\n"


def configure(module: AnsibleModule, *options: str | Path) -> dict[str, Any]:
    slurm_conf = Path(module.params["conf_dir"], "slurm.conf")
    argv = [PROGRAM, "configure", "--json", "--slurm-conf", slurm_conf, *options]
    status, out, err = module.run_command(list(map(str, argv)), expand_user_and_vars=False)
    if status:
        module.fail_json(msg=err.strip(), rc=status)
    outcome: dict[str, Any] = json.loads(out)
    return outcome


def install(module: AnsibleModule, conf_dir: Path, work: Path, limits: list[str]) -> dict[str, Any]:
    # The site's fraction.yaml is replaced only by settings that `configure` has accepted.
    proposed, settings = work / "fraction.yaml", conf_dir / "fraction.yaml"
    proposed.write_text(HEADER + module.params["settings"], encoding="utf-8")
    outcome = configure(module, "--config", proposed, "--output", work / "output")
    for path in site_files(conf_dir, work / "output"):
        if path.exists() and re.search(rb"(?im)^[^#\n]*enable_configless", path.read_bytes()):
            module.fail_json(msg="The role does not support configless mode. Follow the admin's guide.")
    if not module.check_mode:
        outcome = configure(module, "--config", proposed, "--apply", *limits)
    if not settings.exists() or settings.read_bytes() != proposed.read_bytes():
        outcome["changes"].append({"path": str(settings), "diff": ""})
        if not module.check_mode:
            if settings.exists() and not settings.read_bytes().startswith(HEADER.encode()):
                module.backup_local(str(settings))
            proposed.chmod(0o644)
            module.atomic_move(str(proposed), str(settings))
    return outcome


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "conf_dir": {"type": "path", "required": True},
            "state": {"choices": ["present", "restored", "absent"], "default": "present"},
            "settings": {"type": "str", "default": ""},
            "set_limits": {"type": "bool", "default": False},
        },
        supports_check_mode=True,
    )
    conf_dir, state = Path(module.params["conf_dir"]), module.params["state"]
    directory, limits = conf_dir / "fraction", ["--set-limits"] * module.params["set_limits"]
    installed = (directory / "manifest.json").exists()
    if module.check_mode and (state != "present" or not PROGRAM.exists()):
        notes = ["`configure` cannot show this change in advance."]
        module.exit_json(changed=installed or state == "present", notes=notes, ours={})
    if state != "present" and not installed:
        module.exit_json(changed=False, ours={})

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        if state == "present":
            outcome = install(module, conf_dir, work, limits)
        else:
            outcome = configure(module, "--remove", "--output", work / "output", *limits)
        theirs = {str(path): packed(path) for path in site_files(conf_dir, work / "output")}
    if state == "absent" and (directory / "manifest.json").exists():
        module.fail_json(msg=" ".join(outcome["notes"]))

    ours = {str(name): packed(directory / name) for name in files_under(directory)}
    # slurmctld reloads Lua by itself, and hooks are read for each job.
    read_at_start = {path: file for path, file in theirs.items() if not path.endswith(".lua")}
    settings = {name: file for name, file in ours.items() if name.endswith((".yaml", ".service"))}
    edits = [change for change in outcome["changes"] if not change["path"].startswith(f"{directory}/")]
    module.exit_json(
        changed=bool(outcome["changes"] or outcome["limits"]),
        diff={"prepared": "".join(change["diff"] for change in edits) + "\n".join(outcome["limits"])},
        notes=outcome["notes"],
        ours=ours,
        theirs=theirs,
        settings=packed(conf_dir / "fraction.yaml") or {},
        digests={"slurm": digest(read_at_start), "services": digest([read_at_start, settings])},
    )


if __name__ == "__main__":
    main()
