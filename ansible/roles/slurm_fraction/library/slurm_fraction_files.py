"""Gives a host the controller's fraction/ (`ours`) and those of Slurm's files that we edit (`theirs`)."""

from __future__ import annotations

import base64
import os
import re
import shutil
import stat
import tempfile
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

#: `configure` leaves one of these on every line that it changes.
MARK = re.compile(rb"(added by|disabled by|#) slurm-fraction")


def read(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def content(file: dict[str, Any] | None) -> bytes | None:
    return None if file is None else base64.b64decode(file["content"])


def place(module: AnsibleModule, path: Path, file: dict[str, Any] | None, *, keep_mode: bool) -> bool:
    """Replace a file in one step, through any symbolic link. Return whether it had to change."""
    old, new = read(path), content(file)
    if file is None or new is None:
        path.unlink(missing_ok=True)
        return old is not None
    path = path.resolve()
    present = None if old is None else stat.S_IMODE(path.stat().st_mode)
    mode = present if keep_mode and present is not None else file["mode"]
    if (old, present) == (new, mode):
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as temporary:
        temporary.write(new)
    os.chmod(temporary.name, mode)
    module.atomic_move(temporary.name, str(path))
    path.chmod(mode)
    return True


def delete(module: AnsibleModule, directory: Path) -> bool:
    for conf in directory.parent.glob("*.conf"):
        if re.search(rb"(?m)^[^#\n]*" + re.escape(os.fsencode(f"{directory}/")), read(conf) or b""):
            module.fail_json(
                msg=f"{conf} still names {directory}. Mend that, restart Slurm, and run this again."
            )
    if not directory.exists():
        return False
    shutil.rmtree(directory)
    return True


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "conf_dir": {"type": "path", "required": True},
            "state": {"choices": ["present", "absent"], "default": "present"},
            "ours": {"type": "dict"},
            "theirs": {"type": "dict"},
            "settings": {"type": "dict"},
        },
        required_if=[("state", "present", ("ours", "theirs"))],
    )
    directory = Path(module.params["conf_dir"], "fraction")
    if module.params["state"] == "absent":
        module.exit_json(changed=delete(module, directory))

    os.umask(0o022)  # Every user's `sbatch` reads these directories.
    # A file comes after those that it names, and what is obsolete goes last.
    ours = {directory / name: file for name, file in module.params["ours"].items()}
    deepest_first = sorted(ours, key=lambda path: -len(path.parts))
    changed = [path for path in deepest_first if place(module, path, ours[path], keep_mode=False)]
    for name, file in sorted(
        module.params["theirs"].items(), key=lambda item: item[0].endswith("/slurm.conf")
    ):
        path = Path(name)
        # A file that we do not edit, such as cgroup.conf, may differ between hosts for good reason.
        if not any(MARK.search(text or b"") for text in (read(path), content(file))):
            continue
        if path.exists() and not MARK.search(path.read_bytes()):
            module.backup_local(name)
        if place(module, path, file, keep_mode=True):
            changed.append(path)
    # A host needs no fraction.yaml of its own, but `check` would trust an old one.
    own, settings = directory.with_suffix(".yaml"), module.params["settings"]
    if settings and own.exists() and place(module, own, settings, keep_mode=True):
        changed.append(own)
    obsolete = [path for path in directory.rglob("*") if path.is_file() and path not in ours]
    changed += [path for path in obsolete if place(module, path, None, keep_mode=False)]
    module.exit_json(changed=bool(changed), files=list(map(str, changed)))


if __name__ == "__main__":
    main()
