"""The copy of fraction.yaml that is installed for every host to read."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import yaml

from slurm_fraction.core import yaml_values
from slurm_fraction.core.config import Model
from slurm_fraction.site.other_tools import jobstats
from slurm_fraction.slurm.conf.files import read_text


def config_text(path: Path, measured: Mapping[str, Model], beside_jobstats: bool) -> str:
    """The site's fraction.yaml, with any sizes that were measured and any record field that was chosen.

    The other hosts cannot find those out themselves. If there are none, the text stays as the admin wrote it.
    """
    if not measured and not beside_jobstats:
        return read_text(path)
    settings = yaml_values.read(path)
    root = settings and settings.node
    if not isinstance(root, yaml.MappingNode):
        root = yaml.MappingNode("tag:yaml.org,2002:map", [])
    header = ""
    if measured:
        header += "# The site's settings, with the sizes of GPUs that `slurm-fraction configure` measured.\n"
        _add_models(root, measured)
    if beside_jobstats:
        header += jobstats.MARK
        # The key may be there without a value.
        root.value = [pair for pair in root.value if pair[0].value.lower() != "record_field"]
        root.value.append(_yaml_pair("record_field", "SystemComment"))
    return header + str(yaml.serialize(root))


def _yaml_pair(key: str, value: object) -> tuple[yaml.Node, yaml.Node]:
    pair: tuple[yaml.Node, yaml.Node] = next(yaml.compose_all(yaml.safe_dump({key: value}))).value[0]
    return pair


def _add_models(root: yaml.MappingNode, measured: Mapping[str, Model]) -> None:
    sizes = {
        name: {"memory": f"{m.memory_mib}M", **({"reserve": f"{m.reserve_mib}M"} if m.reserve_mib else {})}
        for name, m in measured.items()
    }
    key, models = _yaml_pair("models", sizes)
    for pair in [pair for pair in root.value if pair[0].value.lower() == "models"]:
        root.value.remove(pair)
        models.value += pair[1].value if isinstance(pair[1], yaml.MappingNode) else []
    root.value.append((key, models))
