"""What the TaskProlog makes of the agent's lines, on nodes and in steps of many shapes."""

import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

from slurm_fraction.core import resources
from slurm_fraction.core.request import Level, Request
from slurm_fraction.node.limit import environment
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Share
from slurm_fraction.node.state.jobdir import ENV, JobDir
from slurm_fraction.node.state.part import Run
from slurm_fraction.node.state.refusals import Refusals
from slurm_fraction.nvidia.daemon import MpsError

PINNED, SM = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
LIMIT = "SLURM_FRACTION_LIMIT_MIB"
UID = 4101


def fraction(mib=20480, gpus=(0,), level=Level.WATCHED, layout=Layout.OWN_DAEMON):
    shares = [Share(n, f"GPU-{n}", f"nvidia{n}", mib, mib, 79360) for n in gpus]
    run = Run(7, "7", 0, 0, ())
    return LedgerEntry(run, UID, Request(), level, layout, shares, "", 0, refusals=Refusals(has_log=True))


@pytest.fixture
def task(tmp_path):
    """Gives a task's variables. Of the node's four GPUs it can open the job's, or those in `opens`."""
    script = shutil.copy(resources.shipped("etc/task_prolog"), tmp_path)
    devices = [SimpleNamespace(uuid=f"GPU-{n}", minor=n, name="H100", total_mib=81920) for n in range(4)]

    def run(job, step="", opens=None, run_dir="run", **inherited):
        (tmp_path / "hooks.env").write_text(f"SF_RUN_DIR={tmp_path / run_dir}\n")
        run_dir = tmp_path / run_dir.replace("%n", "n1")
        for number in range(4):
            (tmp_path / f"nvidia{number}").unlink(missing_ok=True)
        for number in opens or [share.index for share in job.shares]:
            (tmp_path / f"nvidia{number}").touch()
        directory = JobDir(run_dir, job.id)
        directory.open_to(UID)
        node = (run_dir / "agent.sock", devices, [], "580.1")
        directory.write(ENV, environment.lines(job, 100, *node, directory.cuda_log(0)))
        env = {"SLURM_JOB_ID": "7", "SLURM_JOB_UID": str(UID), "SLURMD_NODENAME": "n1", **inherited}
        env.update(SLURM_FRACTION_STEP=step)
        done = subprocess.run([script], env=env, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert not done.stderr
        for line in done.stdout.splitlines():
            verb, _, rest = line.partition(" ")
            name, _, value = rest.partition("=")
            if verb != "print":
                env[name] = {"export": value, "unset": None}[verb]
        return {name: value for name, value in env.items() if value}

    return run


def test_a_job_has_the_same_variables_on_nodes_with_other_gpus(task, tmp_path):
    first = task(fraction(gpus=(0, 1), layout=Layout.GPU_DAEMON))
    shutil.rmtree(tmp_path / "run")
    second = task(fraction(gpus=(1, 3), layout=Layout.GPU_DAEMON))
    assert first.keys() == second.keys()
    assert [name for name in first if first[name] != second[name]] == ["SLURM_FRACTION_GPU_UUIDS"]


@pytest.mark.parametrize("gpus", [(0,), (1, 2)])
@pytest.mark.parametrize("mib", [256, 1024, 6144, 23296, 23552, 47872, 48128])
def test_a_step_is_told_what_a_job_of_its_size_is(task, mib, gpus):
    step, job = task(fraction(60 * 1024, gpus), f"{mib}:0:0"), task(fraction(mib, gpus))
    names = ["SLURM_FRACTION_REQUEST_MIB", LIMIT, "SLURM_FRACTION_SHARE", "APPTAINERENV_SLURM_FRACTION_SHARE"]
    names += ["CUPY_GPU_MEMORY_LIMIT", "OLLAMA_CONTEXT_LENGTH"]
    assert [step[name] for name in names] == [job[name] for name in names]


@pytest.mark.parametrize(
    ("level", "layout", "step", "entries"),
    [
        (Level.WATCHED, Layout.GPU_DAEMON, "", "0=20480M,1=20480M"),
        (Level.WATCHED, Layout.GPU_DAEMON, "6144:0:0", "0=6144M,1=6144M"),
        (Level.HARD, Layout.OWN_SERVER, "6144:0:0", "0=6144M,1=6144M"),
        (Level.HARD, Layout.OWN_SERVER, "20480:0:0", None),
        (Level.WATCHED, Layout.OWN_DAEMON, "6144:0:0", "0=6144M"),
        (Level.WATCHED, Layout.GPU_SERVER, "", None),
    ],
)
def test_the_pinned_limit_names_no_gpu_that_a_task_lacks(task, level, layout, step, entries):
    job = fraction(gpus=(1, 3), level=level, layout=layout)
    env = task(job, step)
    assert (env["CUDA_VISIBLE_DEVICES"], env.get(PINNED), env.get(f"APPTAINERENV_{PINNED}")) == (
        "0,1",
        entries,
        entries,
    )
    first = entries and entries.partition(",")[0]
    bound = task(job, step, SLURM_FRACTION_GPU_BIND="1:1", SLURM_GPUS_ON_NODE="2", SLURM_LOCALID="1")
    assert (bound["CUDA_VISIBLE_DEVICES"], bound.get(PINNED)) == ("1", first)
    alone = task(job, step, opens=[3])
    assert (alone["CUDA_VISIBLE_DEVICES"], alone.get(PINNED)) == ("0", first)


@pytest.mark.parametrize(("named", "percent"), [(0, "26"), (10, "10"), (90, "26")])
def test_a_step_cannot_raise_an_sm_ceiling_that_is_only_a_variable(task, named, percent):
    assert task(fraction(layout=Layout.GPU_DAEMON), f"6144:0:{named}")[SM] == percent


def test_a_share_is_of_the_nodes_own_gpu(task):
    assert task(fraction(), "u100000:0:0")[LIMIT] == "7936"


@pytest.mark.parametrize("step", ["0:0:0", "99999:0:0", "x", "08:09:", "$(exit 1):*:-1", "u:u:u"])
def test_a_step_that_names_no_smaller_size_has_the_jobs_variables(task, step):
    assert task(fraction(), step) == task(fraction())


@pytest.mark.parametrize("sizes", [{"was_mib": 8192}, {"was_mib": 16384, "first_mib": 8192}])
def test_after_retries_and_requeues_only_a_step_that_repeats_the_first_size_has_all_of_the_job(task, sizes):
    job = fraction(32768)
    job.run, job.request = Run(7, "7", 0, 5, ()), replace(job.request, **sizes)
    assert [task(job, f"{mib}:0:0")[LIMIT] for mib in (8192, 4096)] == ["32768", "4096"]


def test_a_step_within_a_step_keeps_nothing_of_it(task):
    job = fraction(layout=Layout.GPU_DAEMON)
    outer = task(job, "6144:0:10")
    assert outer["CUDA_LOG_FILE"].endswith("/7/cuda0.steps.log")
    assert task(job, **outer) == task(job)


@pytest.mark.parametrize(
    ("log", "is_kept"),
    [("/run/sf/users/4101/6/cuda0.log", False), ("/home/users/al/7/cuda0.log", True)],
)
def test_the_log_of_another_fraction_is_dropped_even_without_the_list_of_defaults(task, log, is_kept):
    assert (task(fraction(), CUDA_LOG_FILE=log)["CUDA_LOG_FILE"] == log) == is_kept


@pytest.mark.parametrize(
    ("how", "value"),
    [
        ({}, None),
        ({"run_dir": "%n"}, "none"),
        ({"opens": range(4)}, "none"),
        ({"opens": range(4), "SLURM_JOB_NUM_NODES": "1"}, None),
        ({"opens": range(4), "SLURM_EXPORT_ENV": "NONE"}, None),
        ({"opens": range(4), "HYDRA_LAUNCHER": "ssh"}, None),
        ({"opens": range(4), "HYDRA_ENV": "all"}, "all"),
    ],
)
def test_mpiexec_is_kept_from_copying_only_what_cannot_hold(task, how, value):
    assert task(fraction(), **{"SLURM_JOB_NUM_NODES": "2", **how}).get("HYDRA_ENV") == value


def test_a_run_dir_that_is_too_long_for_mps_is_named(tmp_path):
    with pytest.raises(MpsError, match="too long for MPS"):
        JobDir(tmp_path / ("x" * 54), 7).link_pipes(tmp_path)


@pytest.mark.parametrize(
    "epilog",
    ["touch $job/released", "mv $job $job.gone; (sleep 0.5; touch $job.gone/released; mv $job.gone $job) &"],
    ids=["has begun", "has removed the directory"],
)
def test_a_task_that_meets_its_jobs_epilog_halfway_does_not_start(task, tmp_path, epilog):
    task(fraction())
    # The TaskProlog runs this between finding the job and reading its limits.
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\njob={JobDir(tmp_path / 'run', 7).real_path}\n{epilog}\n")
    python.chmod(0o755)
    with pytest.raises(subprocess.CalledProcessError) as failure:
        task(fraction(), SF_PYTHON=str(python), SLURM_FRACTION_TRUNCATE="1")
    assert "its job has ended" in failure.value.stdout
