"""Working out every file that a site needs, or needs back. Nothing here writes."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from slurm_fraction.core import config_file, hostlist, resources, text_file
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.site.billing import billing_weights
from slurm_fraction.site.billing.kinds import Kinds
from slurm_fraction.site.files import edits, manifest, templates
from slurm_fraction.site.files.changes import Change
from slurm_fraction.site.files.edits import planned_conf
from slurm_fraction.site.files.locations import CONFIG_NAME, install_dir
from slurm_fraction.site.files.manifest import Manifest
from slurm_fraction.site.generate import gres_lines, hazards, spreading
from slurm_fraction.site.generate.installed_config import config_text
from slurm_fraction.site.generate.services import service_files
from slurm_fraction.site.hooks import lua_settings, shell_hooks
from slurm_fraction.site.hooks.lua_hooks import PLUGINS
from slurm_fraction.site.inventory import gres_names
from slurm_fraction.site.inventory.cluster_gpus import Release
from slurm_fraction.site.inventory.declared_gpus import UNTYPED
from slurm_fraction.site.inventory.slurm_settings import has_cons_tres
from slurm_fraction.site.inventory.survey import Measure, survey
from slurm_fraction.site.other_tools import jobstats, private_dirs, pyxis
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import SlurmConf, read_text


@dataclass
class Plan:
    #: In the order of writing: a file comes after those that it names.
    changes: list[Change]
    #: The settings as they will be installed.
    config: Config
    notes: list[str] = field(default_factory=list)


def installation(
    config_path: Path, conf: SlurmConf, release: Release, measure: Measure, *, has_jobstats: bool = False
) -> tuple[Plan, Manifest]:
    config = config_file.load(config_path)
    install = install_dir(conf)
    _refuse_unfit(conf, release)
    states_field = config_file.states(config_path, "record_field")
    if has_jobstats and states_field and config.record_field == "AdminComment":
        raise FractionError(
            f"{config_path}: record_field is AdminComment, which Jobstats needs to itself; take that line out"
        )
    had_jobstats = jobstats.was_found(install / CONFIG_NAME)
    beside_jobstats = not states_field and (has_jobstats or had_jobstats)
    if beside_jobstats:
        config = replace(config, record_field="SystemComment")
    if hidden := private_dirs.hidden_run_dir(conf, config):
        raise FractionError(f"{config_path}: {hidden}; {private_dirs.RUN_DIR_REMEDY}")
    if unknown := pyxis.unknown_place(conf, config):
        raise FractionError(f"{unknown}; {pyxis.UNKNOWN_PLACE_REMEDY}")
    found = survey(config, conf, release, measure)
    if hidden := private_dirs.hidden_shm(conf, config, found.slots):
        raise FractionError(f"{conf.path}: {hidden}; {private_dirs.SHM_REMEDY}")

    lua_settings.check_profiles(config, found.inventory)

    editor = edits.Editor(conf)
    editor.extend("GresTypes", ["gpu", "shard", *gres_names.gres_names(config)])
    selection = ["MULTIPLE_SHARING_GRES_PJ"] if found.inventory.multiple_sharing else []
    if spreading.is_over_gpus(config, release):
        selection.append(spreading.LEAST_LOADED_GPU)
        found.inventory = replace(found.inventory, backfill_minutes=spreading.backfill_minutes(conf))
    if selection:
        default = [] if conf.get("SelectTypeParameters") else ["CR_Core_Memory"]
        editor.extend("SelectTypeParameters", [*default, *selection])
    notes = gres_lines.edit(editor, conf, config, found.slots)
    notes += billing_weights.edit(editor, conf, config, Kinds(conf, planned_conf(conf, editor.texts())))
    notes += hazards.edit(editor, conf, found.slots, release)
    if beside_jobstats and not had_jobstats:
        notes.append("Jobstats keeps AdminComment, so sacct shows the usage records in SystemComment.")
    if found.inventory.apart:
        whole = hostlist.fold(node.name for node in found.inventory.nodes if node.name not in found.slots)
        others = f"Whole-GPU jobs keep to {whole}" if whole else "No node is left for whole-GPU jobs"
        notes.append(f"Only fractions get the GPUs of {hostlist.fold(found.slots)}. {others}.")
    notes += (
        f"All {'untyped' if name == UNTYPED else name} GPUs are taken to have the "
        f"{format_mib(model.memory_mib)} measured on one node. Where they differ, give those nodes a model "
        "in fraction.yaml."
        for name, model in found.measured.items()
    )
    for name in found.inventory.foreign_gres:
        instead = "users ask for vram:20G instead" if name == "gpu_mem" else "fractions cannot use that name"
        notes.append(f"Nodes already have a GRES named {name}. It stays as it is, so {instead}.")
    notes += spreading.edit(editor, conf, config, found.slots, release)

    scripts = shell_hooks.edit(editor, conf, install, release)
    scripts.update((name, read_text(_shipped(shell_hooks.source(name)))) for name in shell_hooks.SCRIPTS)
    scripts["health_check.sh"] = templates.render(
        "templates/health_check.sh.j2",
        python=sys.executable,
        package=resources.PACKAGE_DIR,
        slurm_conf=conf.path,
        slurm_bin=config.paths.slurm_bin or "",
    )
    files = {
        CONFIG_NAME: config_text(config_path, found.measured, beside_jobstats),
        "shared_nodes": "".join(f"{node}\n" for node in found.slots),
        pyxis.MOUNTS: pyxis.mounts(config, install),
        **{name: read_text(_shipped(name)) for name in shell_hooks.SUBMITIT_PLUGIN},
        **service_files(config, conf),
        **{f"lua/{name}": text for name, text in _lua_library().items()},
        "lua/settings.lua": lua_settings.render(config, found.inventory),
    }
    lua_scripts = _enter_lua(editor, conf, files, notes)
    earlier = Manifest.read(install)
    present = earlier.files if earlier else ()
    # A chain that is no longer needed stays, because slurmd runs it until its restart.
    chains = [name for name in present if name.startswith("chain/")]
    record = Manifest.of(config.shard_mib, found.inventory, {*files, *scripts, *chains})

    changes = [Change.to(install / name, text, 0o644) for name, text in files.items()]
    changes += (Change.to(install / name, text, 0o755) for name, text in scripts.items())
    changes += [*lua_scripts, *map(_unless_only_moved, _conf_changes(conf, editor.texts()))]
    changes += (Change.to(install / name, None, 0o644) for name in present if name not in record.files)
    changes.append(Change.to(install / manifest.NAME, record.text(), 0o644))
    return Plan(changes, config, notes), record


def removal(conf: SlurmConf) -> list[Change]:
    """The site's own files as they would be without us."""
    conf.beside("gres.conf")
    conf.beside("cgroup.conf")
    changes = _conf_changes(conf, edits.Editor(conf).texts())[::-1]
    return changes + [Change.to(plugin.script(conf), plugin.stock_text(conf)) for plugin in PLUGINS]


def _refuse_unfit(conf: SlurmConf, release: Release) -> None:
    if release < releases.SHARDS:
        raise FractionError("shards need Slurm 22.05 or later")
    if not has_cons_tres(conf, release):
        raise FractionError(
            f"{conf.where('SelectType')}: shards need SelectType=select/cons_tres; switch to it first, at a "
            "time when no job runs"
        )
    for statement in (statement for file in conf.files.values() for statement in file.statements[-1:]):
        if statement.include and not statement.text[-1].isspace():
            raise statement.fault("Slurm misreads an Include on a line that has no end; add a line end")
    # Slurm reads Prolog as a pattern, and none of its files can quote these.
    if odd := re.search(r'[\0-\x1f"\\*?\[\],]', str(conf.directory)):
        raise FractionError(f"slurm.conf cannot name scripts under {conf.directory}, which holds {odd[0]!r}")


def _conf_changes(conf: SlurmConf, texts: Mapping[Path, str]) -> list[Change]:
    """Each file that was read, changed or not, with slurm.conf last."""
    return [
        Change.to(file.statements[0].path if file.statements else real, texts[real])
        for real, file in reversed(conf.files.items())
    ]


def _lines_by_key(text: str) -> list[list[str]]:
    """Lines with different keys may change places in slurm.conf, unless an Include lies between them."""
    parts = re.split(r"(?im)^([ \t]*include\b.*)", text)
    return [
        sorted(part.split("\n"), key=lambda line: line.partition("=")[0].strip().lower()) for part in parts
    ]


def _unless_only_moved(change: Change) -> Change:
    """We write our settings last, but a line that an admin has added below them needs no change."""
    is_moved = change.old and change.new and _lines_by_key(change.old) == _lines_by_key(change.new)
    return replace(change, new=change.old) if is_moved and change.path.name != "gres.conf" else change


def _shipped(name: str) -> Path:
    return resources.shipped(name if ".d/" in name else f"etc/{name}")


def _lua_library() -> dict[str, str]:
    """The modules come before the plugins that load them, since sbatch may run while they are written."""
    root = resources.shipped("etc/lua")
    paths = [*sorted(root.glob("*/*.lua")), *sorted(root.glob("*.lua"))]
    return {str(path.relative_to(root)): read_text(path) for path in paths}


def _enter_lua(
    editor: edits.Editor, conf: SlurmConf, files: dict[str, str], notes: list[str]
) -> list[Change]:
    """Turn both plugins on, add their entry files to `files`, and return the changes to Slurm's scripts."""
    directory = install_dir(conf) / "lua"
    changes = []
    for plugin in PLUGINS:
        script, chained = plugin.script(conf), not plugin.is_dormant(conf)
        if not plugin.is_on(conf):
            editor.extend(plugin.key, ["lua"])
        if not chained:
            notes.append(f"{script} was not in use, since {plugin.key} lacked lua. Its rules stay off.")
        entry = f"{plugin.name}_entry.lua"
        files[f"lua/{entry}"] = templates.render(
            f"templates/{entry}.j2", directory=directory, chained=chained
        )
        lua = "".join(text for name, text in files.items() if name.startswith("lua/"))
        digest = hashlib.sha256(text_file.encode(lua)).hexdigest()[:8]
        changes.append(Change.to(script, plugin.entered(conf, directory / entry, digest)))
    return changes
