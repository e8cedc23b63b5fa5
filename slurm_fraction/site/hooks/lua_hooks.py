"""Having Slurm's job_submit.lua and cli_filter.lua call our plugins.

Slurm loads one script of each name. The site's own stays where it is and gains a first line, so the admin can
go on editing it there, and Slurm still notices those edits.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core import text_file
from slurm_fraction.site.files import templates
from slurm_fraction.site.files.changes import Change
from slurm_fraction.site.files.edits import Editor
from slurm_fraction.site.files.locations import install_dir
from slurm_fraction.site.files.templates import lua_string
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.conf.files import SlurmConf, read_text
from slurm_fraction.slurm.conf.syntax import items

MISSING_REMEDY = "install Slurm's Lua plugins, or rebuild it with Lua's headers present"

_MARK = "-- added by slurm-fraction"
_OUR_LINE = re.compile(rf"^.* {_MARK} \(\w+(, with this file)?\)\r?\n", re.MULTILINE)


@dataclass(frozen=True)
class LuaPlugin:
    """One of Slurm's two Lua plugins. Where a method takes `conf`, that is without our changes."""

    name: str
    #: The setting of slurm.conf that turns it on.
    key: str

    def script(self, conf: SlurmConf) -> Path:
        moved = f"{self.name}_lua_path="
        paths = [
            item[len(moved) :] for item in items(conf.get("CliFilterParameters")) if item.startswith(moved)
        ]
        return conf.named(paths[0] if paths else f"{self.name}.lua")

    def is_on(self, conf: SlurmConf) -> bool:
        return conf.has(self.key, "lua") or conf.has(self.key, f"{self.name}/lua")

    def stock_text(self, conf: SlurmConf) -> str | None:
        """The script without our line, or None if the site has no script of its own."""
        path = self.script(conf)
        if not path.exists():
            return None
        text = read_text(path)
        line = _OUR_LINE.search(text)
        stock = _OUR_LINE.sub("", text)
        return None if line and line[1] and not stock.strip() else stock

    def _is_ours(self, conf: SlurmConf) -> bool:
        """Whether `configure` creates this file, even if the admin has since added to it or replaced it."""
        path = self.script(conf)
        if not path.exists():
            return True
        if line := _OUR_LINE.search(read_text(path)):
            return bool(line[1])
        # The admin has replaced our file after we turned the plugin on. Its rules are in force, and must stay
        # so.
        return not self.is_on(conf) and self.is_on(SlurmConf(conf.path))

    def is_dormant(self, conf: SlurmConf) -> bool:
        """Whether the site has a script that Slurm did not load before, and that must therefore stay off."""
        return not self.is_on(conf) and not self._is_ours(conf)

    def has_later_rules(self, conf: SlurmConf) -> bool:
        """Whether the admin has added rules that run only because we turned the plugin on."""
        return not self.is_on(conf) and self._is_ours(conf) and self.stock_text(conf) is not None

    def with_our_line(self, conf: SlurmConf, entry: Path, digest: str) -> str:
        """The script with our line. `digest` changes with our Lua files, so slurmctld reloads them."""
        stock = self.stock_text(conf)
        call = 'return enter()(debug.getinfo(1, "S").source:sub(2))'
        if self is JOB_SUBMIT:
            code = f"local enter = assert(loadfile({lua_string(entry)})) {call}"
        else:
            # Configless mode sends this script to hosts that may lack our files, and sbatch must work there.
            code = f"local enter = loadfile({lua_string(entry)}) if enter then {call} end"
            if not self.is_on(conf):
                code += (
                    " local function pass() return 0 end"
                    " slurm_cli_setup_defaults, slurm_cli_pre_submit, slurm_cli_post_submit ="
                    " pass, pass, pass return 0"
                )
        mark = f"{_MARK} ({digest}{', with this file' if self._is_ours(conf) else ''})"
        line = f"if not rawget(_G, 'slurm_fraction_entered') then {code} end {mark}\n"
        # Lua allows `#!` only at the very start.
        head = re.match(r"(\ufeff?#.*\n)?", stock or "")[0]  # type: ignore[index]
        return head + line + (stock or "")[len(head) :]


JOB_SUBMIT = LuaPlugin("job_submit", "JobSubmitPlugins")
CLI_FILTER = LuaPlugin("cli_filter", "CliFilterPlugins")
PLUGINS = (JOB_SUBMIT, CLI_FILTER)


def missing_plugins(conf: SlurmConf, cluster: SlurmClient) -> str | None:
    """Describe the problem if this host's Slurm was built or packaged without Lua."""
    present = _installed_plugins(cluster, conf.get("PluginDir"))
    missing = [f"{p.name}_lua.so" for p in PLUGINS if present and f"{p.name}_lua" not in present]
    if not missing:
        return None
    return f"Slurm here lacks {' and '.join(missing)}, so turning Lua on stops all submission"


def has_our_line(text: str) -> bool:
    return bool(_OUR_LINE.search(text))


def _installed_plugins(slurm: SlurmClient, plugin_dir: str | None) -> set[str] | None:
    """The names of Slurm's plugins on this host, or None if their directory cannot be found."""
    directories = [Path(name) for name in (plugin_dir or "").split(":") if name]
    if not directories and (program := shutil.which(slurm.program("scontrol"))):
        prefix = Path(program).resolve().parent.parent
        directories = [*prefix.glob("lib*/slurm*"), *prefix.glob("lib/*/slurm*")]
    names: set[str] = set()
    for directory in directories:
        with contextlib.suppress(OSError):
            names.update(name.removesuffix(".so") for name in os.listdir(directory) if name.endswith(".so"))
    return names if "select_cons_tres" in names else None


def edit(
    editor: Editor, conf: SlurmConf, lua_files: Mapping[str, str], notes: list[str]
) -> tuple[dict[str, str], list[Change]]:
    """Turn both plugins on, and add to `notes` what the admin should know.

    Returns the plugins' entry files by their names below `fraction/`, and the changes to Slurm's two scripts.
    """
    directory = install_dir(conf) / "lua"
    entry_files, changes = {}, []
    digest = hashlib.sha256(text_file.encode("".join(lua_files.values())))
    for plugin in PLUGINS:
        script, chained = plugin.script(conf), not plugin.is_dormant(conf)
        if not plugin.is_on(conf):
            editor.extend(plugin.key, ["lua"])
        if not chained:
            notes.append(f"{script} was not in use, since {plugin.key} lacked lua. Its rules stay off.")
        entry = f"{plugin.name}_entry.lua"
        text = templates.render(f"templates/{entry}.j2", directory=directory, chained=chained)
        entry_files[f"lua/{entry}"] = text
        digest.update(text_file.encode(text))
        changes.append(
            Change.to(script, plugin.with_our_line(conf, directory / entry, digest.hexdigest()[:8]))
        )
    return entry_files, changes
