import inspect
import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from slurm_fraction.cli import main

#: Click 8.1, the last for Python 3.9, mixes stderr into stdout unless it is told not to.
APART = {"mix_stderr": False} if "mix_stderr" in inspect.signature(CliRunner).parameters else {}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Runs `report` on a saved file that holds these lines, this text or these bytes."""
    saved = tmp_path_factory.mktemp("report") / "jobs.txt"

    def run(content, *options, exits=0):
        text = "\n".join(content) + "\n" if isinstance(content, list) else content
        saved.write_bytes(text if isinstance(text, bytes) else text.encode())
        result = CliRunner(**APART).invoke(main, ["report", str(saved), *options], catch_exceptions=False)
        output = result.stdout + result.stderr
        assert result.exit_code == exits, output
        return SimpleNamespace(stdout=result.stdout, stderr=result.stderr, output=output)

    return run


@pytest.fixture(scope="module")
def data(report):
    return lambda content, *options, **how: json.JSONDecoder().raw_decode(
        report(content, "--json", *options, **how).stdout
    )[0]
