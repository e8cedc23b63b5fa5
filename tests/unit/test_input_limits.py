"""Input past a stated limit is refused, by a process that may not map more than 1 GB."""

import subprocess
import sys

import pytest

MIB = 1 << 20
TRACE = "num_gpu,gpu_milli\n"
SACCT = "JobID|Submit|Start|End|Timelimit|AllocTRES\n"
NODES = "gpu,cpu_milli,memory_mib\n"
JOBS = "simulate replay --jobs"
CHECK = "check --slurm-conf"
CONFIGURE = "configure --slurm-conf"

#: The command, the file's head, a text and its repeats or else a size to fill with NULs, and the refusal.
CASES = {
    "file": (JOBS, TRACE, None, 513 * MIB, "limit of 512 MiB"),
    "line": (JOBS, TRACE, None, 400 * MIB, ":2: longer than the limit of 1,048,576 characters"),
    "first-line": ("simulate pack --nodes", "", None, 400 * MIB, ":1: longer than the limit"),
    "sacct-line": (JOBS, SACCT, "|", 2 * MIB, ":2: longer than the limit"),
    "quoted-row": (JOBS, TRACE, '"\n",' + "," * 99, 20_000, "the row is over the limit"),
    "columns": (JOBS, TRACE.strip(), ",x", 30_000, "limit of 1,000 columns"),
    "jobs": (JOBS, TRACE, "1,500\n", 500_001, "limit of 500,000 rows"),
    "sacct-jobs": (JOBS, SACCT, "1|1|1|2|9|gres/gpu=1\n", 500_001, "limit of 500,000 rows with a GRES"),
    "sacct-lines": (JOBS, SACCT, "\n", 5_000_000, "limit of 5,000,000 lines"),
    "models": (JOBS, "num_gpu,gpu_milli,gpu_spec\n1,5,", "a|", 300, "limit of 500 characters"),
    "gpus": ("simulate pack --nodes", NODES, "256,1,1\n", 400, "limit of 100,000 GPUs"),
    "cluster": ("simulate pack --cluster 99999x256 --jobs", TRACE, "1,500\n", 1, "limit of 100,000 GPUs"),
    "conf-file": (CHECK, "", None, 400 * MIB, "limit of 8 MiB"),
    "conf-lines": (CONFIGURE, "", "\n", 8 * MIB, "limit of 200,000 lines"),
    "conf-line": (CONFIGURE, "A=", "\\", 7 * MIB, ":1: longer than the limit"),
    "conf-continued": (CHECK, "", "A=" + "1" * 50 + " \\\n", 100_000, ":1: longer than the limit"),
    "yaml": ("status --config", "", None, 400 * MIB, "limit of 1 MiB"),
    "yaml-names": ("status --config", "nodes:\n", '- {names: "n[1-131000]"}\n', 400, "500,000 node names"),
    "yaml-tabs": ("status --config", "colour: red\n", "\t\n", 40_000, "unknown key 'colour'"),
}


def refusal(*argv):
    limited = ["sh", "-c", 'ulimit -v 1000000 && exec "$@"', "sh", sys.executable, "-m", "slurm_fraction"]
    done = subprocess.run([*limited, *argv], capture_output=True, text=True)
    assert done.returncode in (1, 2)
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("case", CASES)
def test_the_refusal_states_the_limit(case, tmp_path):
    command, head, text, count, message = CASES[case]
    with (tmp_path / "input").open("w") as file:
        file.write(head)
        if text:
            file.write(text * count)
        else:
            file.truncate(count)
    assert message in refusal(*command.split(), tmp_path / "input")


@pytest.mark.parametrize(
    ("names", "text"), [(["a"] * 300, "A=1\n" * 1000), (["a", "b", "c"], "\n" * 70_000)], ids=["one", "many"]
)
def test_included_files_count_together(names, text, tmp_path):
    for name in set(names):
        (tmp_path / name).write_text(text)
    (tmp_path / "slurm.conf").write_text("".join(f"Include {name}\n" for name in names))
    assert "limit of 200,000 lines" in refusal("check", "--slurm-conf", tmp_path / "slurm.conf")
