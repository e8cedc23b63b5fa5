"""Whether Slurm runs our hooks, and whether anyone but the admin could change what it runs."""

from __future__ import annotations

import contextlib
import glob
import os
import pwd
import re
import shlex
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.check.checked_site import CheckedSite
from slurm_fraction.site.check.findings import CONFIGURE, Finding
from slurm_fraction.site.files.manifest import Manifest
from slurm_fraction.site.hooks import lua_hooks, prolog_flags, shell_hooks
from slurm_fraction.site.other_tools import pyxis, script_text
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import read_text

_LUA_POSIX = ("/usr/share/lua/*/posix*", "/usr/local/share/lua/*/posix*")


def in_place(site: CheckedSite) -> Iterator[Finding]:
    """Check that slurm.conf and the two Lua scripts run all of our hooks and plugins."""
    conf = site.conf
    if not site.named_install:
        yield Finding(
            "not-configured", str(conf.path), "Slurm runs none of slurm-fraction's hooks", CONFIGURE
        )
        return
    for key, name in shell_hooks.OURS.items():
        lines = conf.setting(key)
        if not shell_hooks.takes_several(key, site.version[:2] if site.version else releases.SEVERAL_PROLOGS):
            lines = lines[-1:]
        ours = {str(site.named_install / path) for path in (name, shell_hooks.chain_name(key))}
        if ours.isdisjoint(line.get(key) for line in lines):
            yield Finding("hook-not-run", conf.where(key), f"Slurm does not run our {key}", CONFIGURE)
    yield from _prolog_flags(site)
    for plugin in lua_hooks.PLUGINS:
        script = plugin.script(conf)
        # A configless node is sent no job_submit.lua, and needs none.
        elsewhere = not script.exists() and site.install.parent != conf.directory
        if not plugin.is_on(conf):
            yield Finding("hook-not-run", conf.where(plugin.key), f"{plugin.key} lacks lua", CONFIGURE)
        elif not elsewhere and not (script.exists() and lua_hooks.has_our_line(read_text(script))):
            yield Finding("hook-not-run", str(script), "the line that runs our plugin is missing", CONFIGURE)


def _prolog_flags(site: CheckedSite) -> Iterator[Finding]:
    conf, where = site.conf, site.conf.where("PrologFlags")
    if not prolog_flags.runs_at_allocation(conf, site.version and site.version[:2]):
        problem = "without PrologFlags=Alloc, a fraction can be held with no limit prepared"
        yield Finding("prolog-flags", where, problem, CONFIGURE)
    if conf.has("PrologFlags", "RunInJob") and site.version and site.version < releases.RUN_IN_JOB_NAMES_GPUS:
        problem = (
            "before Slurm 26.05, RunInJob can hide a job's GPUs from the prolog on all but its first node"
        )
        remedy = "remove RunInJob, or keep fractions to one node"
        yield Finding("prolog-flags", where, problem, remedy, "warning")
    if not conf.has("PrologFlags", "NoHold"):
        return
    if any(conf.has("PrologFlags", flag) for flag in ("Contain", "RunInJob", "X11")):
        yield Finding(
            "prolog-flags", where, "Slurm refuses NoHold beside Contain, RunInJob or X11", CONFIGURE
        )
    if prolog_flags.launch_is_impatient(conf):
        problem = "under NoHold, srun gives up on a fraction that must wait for an MPS server to restart"
        yield Finding("prolog-flags", conf.where("BatchStartTimeout"), problem, CONFIGURE, "warning")


def files(site: CheckedSite) -> Iterator[Finding]:
    """Check that every file in the manifest is on this host, and that all users can read or run it."""
    if not site.named_install:
        return
    remedy = f"copy {site.named_install} from the controller, or {CONFIGURE}"
    manifest = Manifest.read(site.install)
    if manifest is None:
        yield Finding("file-missing", str(site.install), "our files are not on this host", remedy)
        return
    for name in manifest.files:
        path = site.install / name
        is_script = name in shell_hooks.SCRIPTS or name.startswith("chain/")
        wanted = 0o555 if is_script else 0o444
        if not path.exists():
            yield Finding("file-missing", str(path), "this file of ours is missing", remedy)
        elif path.stat().st_mode & wanted != wanted:
            problem = f"not every user can {'run' if is_script else 'read'} this file"
            yield Finding(
                "file-mode", str(path), problem, f"chmod {wanted | 0o200:o} {shlex.quote(str(path))}"
            )


def hook_paths(install: Path) -> dict[str, Path]:
    """The paths that hooks.env gives the hooks, under names such as `python` for SF_PYTHON."""
    path = install / "hooks.env"
    found = re.findall(r"(?m)^SF_(\w+)=(.+)$", read_text(path) if path.exists() else "")
    try:
        return {name.lower(): Path("".join(shlex.split(value))) for name, value in found}
    except ValueError:
        raise FractionError(f"{path} is damaged, so our hooks fail; {CONFIGURE}") from None


def programs(site: CheckedSite) -> dict[str, Path]:
    """The interpreter and the package that the hooks run."""
    return {name: path for name, path in hook_paths(site.install).items() if name in ("python", "package")}


def writable(site: CheckedSite) -> Iterator[Finding]:
    """Find the files that Slurm runs, and the directories above them, that an ordinary user can change."""
    conf, program = site.conf, programs(site)
    # Whoever may write slurm.conf chooses the hooks anyway.
    trusted = {0, conf.path.stat().st_uid}
    for key in ("SlurmUser", "SlurmdUser"):
        with contextlib.suppress(KeyError):
            trusted.add(pwd.getpwnam(conf.get(key) or "root").pw_uid)
    paths = [conf.path, *conf.files, site.install, *site.install.rglob("*"), *program.values()]
    paths += (plugin.script(conf) for plugin in lua_hooks.PLUGINS)
    paths += (script for key in shell_hooks.OURS for script in script_text.site_scripts(conf, key))
    if "package" in program:
        paths += sorted(program["package"].rglob("*.py"))
    if conf.locate:
        # Slurm runs nothing from a copy, which may well lie in the admin's home.
        paths = [path for path in paths if not path.resolve().is_relative_to(conf.directory.resolve())]
        paths.append(site.named_install.parent if site.named_install else conf.path)
    reported: list[Path] = []
    for path in sorted(_with_parents(paths)):
        fault = _write_access(path.stat(), trusted)
        if fault and not any(path.is_relative_to(parent) for parent in reported):
            reported.append(path)
            problem = f"{fault[0]}, and so can change what Slurm runs as root or for other users"
            yield Finding("writable", str(path), problem, f"{fault[1]} {shlex.quote(str(path))}")


def _with_parents(paths: Iterable[Path]) -> set[Path]:
    """Those of the files that exist, the targets of any links, and every directory above either."""
    found: set[Path] = set()
    for named in filter(Path.exists, paths):
        for path in (named, named.resolve()):
            while path not in found:
                found.add(path)
                path = path.parent
    return found


def _write_access(status: os.stat_result, trusted: set[int]) -> tuple[str, str] | None:
    """If an untrusted user can write a file, say who, and give the command that stops it."""
    if status.st_uid not in trusted:
        return f"the user with uid {status.st_uid} owns this", "chown root"
    if stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX:
        return None
    if status.st_mode & stat.S_IWOTH:
        return "every user can write this", "chmod go-w"
    if status.st_mode & stat.S_IWGRP and status.st_gid != 0:
        return f"the group with gid {status.st_gid} can write this", "chmod go-w"
    return None


def containers(site: CheckedSite) -> Iterator[Finding]:
    if not site.named_install:
        return
    if unknown := pyxis.unknown_place(site.conf, site.config):
        yield Finding("pyxis-mounts", "enroot", unknown, f"{pyxis.UNKNOWN_PLACE_REMEDY}, and {CONFIGURE}")
    for path in pyxis.missing_links(site.conf, site.config):
        problem = "pyxis's containers need this link, and our prolog has not run since or could not make it"
        yield Finding("pyxis-mounts", str(path), problem, shlex.quote(str(site.named_install / pyxis.LINKER)))


def lua_posix(site: CheckedSite) -> Iterator[Finding]:
    """Look for lua-posix on this host. Any version passes, since we cannot tell which Lua Slurm uses."""
    if site.named_install and not any(glob.glob(pattern) for pattern in _LUA_POSIX):
        problem = "without it, an srun in a fraction is refused if it has options per GPU"
        yield Finding("lua-posix", "this host", problem, "install lua-posix wherever srun runs", "warning")


CHECKS = (in_place, files, containers, lua_posix, writable)
