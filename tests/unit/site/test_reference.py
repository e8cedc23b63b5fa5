"""The reference pages keep up with the code."""

import re
from pathlib import Path

from click.testing import CliRunner

from slurm_fraction.cli import main
from slurm_fraction.core import config_file, resources

DOCS = Path(__file__).parents[3] / "docs"


def test_every_key_is_documented_and_the_example_loads(tmp_path):
    page = (DOCS / "reference/configuration.md").read_text()
    keys = re.findall(r'(?m)^ +"(\w+)": \(', Path(config_file.__file__).read_text())
    assert len(keys) > 30
    assert [key for key in keys if not re.search(rf"[`.]{key}[`.]", page)] == []
    (tmp_path / "example.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    assert config_file.load(tmp_path / "example.yaml").nodes[1].driver == 580


def test_findings_and_their_table_agree():
    source = "".join(path.read_text() for path in (resources.PACKAGE_DIR / "site").rglob("*.py"))
    table = (DOCS / "how-to/troubleshooting.md").read_text().split("## What `check` finds")[1].split("\n#")[0]
    documented = re.findall(r"`([\w-]+)`", "".join(re.findall(r"(?m)^\|[^|]*", table)))
    assert set(re.findall(r'(?:Finding\(\s*|yield )"([\w-]+)"', source)) == set(documented)


def test_shell_completion_offers_commands_and_options():
    def offers(line):
        env = {
            "COMP_WORDS": line,
            "COMP_CWORD": str(line.count(" ")),
            "_SLURM_FRACTION_COMPLETE": "bash_complete",
        }
        return CliRunner().invoke(main, prog_name="slurm-fraction", env=env).output.split()

    assert offers("slurm-fraction conf") == ["plain,configure"]
    assert offers("slurm-fraction check --dr") == ["plain,--drain"]
