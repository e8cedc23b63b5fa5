"""Each row of docs/reference/failures.md that concerns the node."""

import contextlib
import os
import pwd
import resource
import shutil
import signal
import socket
import sqlite3
import subprocess

import pytest
from support import sites
from support.node import (
    Console,
    attempt,
    gpu_of,
    hold,
    ledger_ids,
    mps_processes,
    only_daemon,
    paths,
    skipping,
    start_holder,
    view,
    wait_until_clean,
)

from slurm_fraction.core.proc_files import read_proc
from slurm_fraction.core.processes import Process
from slurm_fraction.node import hook


@pytest.fixture(scope="module")
def c(make_module_cluster):
    return make_module_cluster(driver=580, nodes=1)


def refusal(c, gres="gpu_mem:10G"):
    """What `srun` is told when its fraction cannot start."""
    done = c.run("srun", f"--gres={gres}", "echo", "ran", check=False)
    assert done.returncode
    assert "ran" not in done.stdout.split()
    # If backfill saw the job wait, the node is `planned`, or `mixed-`, until its next pass.
    assert c.node_state("n1").rstrip("-") in ("idle", "planned", "mixed", "allocated", "completing")
    return done.stdout + done.stderr


def edit_ledger(c, statement):
    with contextlib.closing(sqlite3.connect(paths(c).state_dir / "ledger.sqlite")) as ledger, ledger:
        ledger.execute(statement)


@contextlib.contextmanager
def disk_full(c):
    """The agent can write nothing past a file's first 256 bytes, so its ledger, spool and log all fail."""
    agent = c.pid("agent-n1")
    before = resource.prlimit(agent, resource.RLIMIT_FSIZE)
    resource.prlimit(agent, resource.RLIMIT_FSIZE, (256, before[1]))
    try:
        yield
    finally:
        resource.prlimit(agent, resource.RLIMIT_FSIZE, before)


def other_jobs_run(c):
    assert c.out("srun", "echo", "ran") == "ran"
    assert c.out("srun", "--gres=gpu:1", "echo", "ran") == "ran"


def test_with_the_agent_dead_only_fractions_are_kept_from_starting(c):
    c.stop("agent-n1")
    other_jobs_run(c)
    batch = c.sbatch("--gres=gpu_mem:10G", script=attempt("12G"))
    stubborn = c.sbatch("--gres=gpu_mem:10G", "--no-requeue", script="echo ran")
    assert "agent on n1 is not running" in refusal(c)
    assert c.wait_ended(stubborn) in ("CANCELLED", "FAILED")
    assert "ran" not in c.output(stubborn).split()
    c.wait_for(lambda: c.squeue(batch, "RestartCnt") == "1" and c.state(batch) == "PENDING")
    assert "12G=" not in c.output(batch)

    c.start("agent-n1")
    c.hurry(batch)
    c.wait_output(batch, "12G=3")
    wait_until_clean(c)


def test_with_the_agent_frozen_other_jobs_still_run(c):
    c.freeze("agent-n1")
    other_jobs_run(c)


def test_an_error_in_the_prolog_of_a_node_without_its_agent_drains_nothing(c):
    c.stop("agent-n1")
    job = c.sbatch("--gres=gpu:1", "--hold", script="echo ran")
    (obstacle := paths(c).run_dir / "jobs" / job).touch()
    try:
        c.run("scontrol", "release", job)
        c.wait_for(lambda: "ran" in c.output(job) or "drain" in c.node_state("n1"))
    finally:
        obstacle.unlink()
    assert "drain" not in c.node_state("n1")


def test_the_late_prolog_of_an_ended_fraction_leaves_its_files_to_the_agent(c):
    job = Console(c, "--gres=gpu_mem:20G")
    c.stop("agent-n1")
    job.finish()
    c.wait_ended(job.job)
    prolog = c.etc / "fraction" / "prolog.d" / "50-slurm-fraction"
    uid = str(pwd.getpwnam(c.alice).pw_uid)
    env = {"SLURM_JOB_ID": job.job, "SLURM_JOB_UID": uid, "SLURM_JOB_GPUS": "0", "SLURMD_NODENAME": "n1"}
    c.run(str(prolog), user=c.admin, env=env)
    assert (paths(c).run_dir / "jobs" / job.job / "released").exists()
    c.start("agent-n1")
    assert c.record(job.job)["end"] == "ok"
    wait_until_clean(c)


def test_running_jobs_keep_their_limits_and_servers_through_a_restart(c):
    staying, leaving = (Console(c, "--gres=gpu_mem:20G") for _ in range(2))
    pid = staying.start_holding("10G")
    leaving.start_holding("5G")
    c.wait_for(lambda: all(fraction["peak_mib"] for fraction in view(c)["fractions"]))
    server = gpu_of(c, pid)[1]["server"]

    c.stop("agent-n1", signal.SIGKILL)
    assert staying.run(attempt("30G")) == "30G=3"
    leaving.finish()
    c.start("agent-n1")

    assert gpu_of(c, pid)[1]["server"] == server
    record = c.record(leaving.job)
    assert (record["peak_mib"], record["end"]) == ("5568", "ok")
    staying.run(hold("15G"))
    assert staying.record()["end"] == "over_limit"
    wait_until_clean(c)


def test_a_repeated_prolog_that_fails_leaves_a_running_job_its_limit(c):
    job = Console(c, "--gres=gpu_mem:20G")
    run_dir = paths(c).run_dir
    directory = run_dir / "jobs" / job.job / "mps"
    aside = directory.rename(directory.with_name("aside"))
    directory.touch()
    try:
        assert hook.ask_agent(str(run_dir), "admit", "n1", int(job.job), pwd.getpwnam(c.alice).pw_uid)
    finally:
        directory.unlink(missing_ok=True)
    assert f"job {job.job}: cannot renew its limits yet" in c.log("agent-n1")
    aside.rename(directory)
    assert job.run(attempt("30G")) == "30G=3"
    assert job.record()["end"] == "ok"


def test_use_that_the_agent_missed_is_not_recorded_as_zero(c):
    job = Console(c, "--gres=gpu_mem:20G")
    c.stop("agent-n1", signal.SIGKILL)
    job.run(hold("5G", 0))
    job.finish()
    c.start("agent-n1")
    assert c.record(job.job)["peak_mib"] == "5568"


def test_a_missed_epilog_is_made_up_for(c):
    job = start_holder(c, "gpu_mem:70G", "5G")
    with skipping(c, "epilog"):
        c.cancel(job)
    assert ledger_ids(c) == [int(job)]
    # The next job on that GPU does not wait for the periodic round.
    assert c.out("srun", "--gres=gpu_mem:70G", "bash", "-c", attempt("60G")) == "60G=0"
    assert c.record(job)["end"] == "lost"
    wait_until_clean(c)


def test_after_a_reboot_nothing_of_the_old_boot_is_trusted(c):
    job = start_holder(c, "gpu_mem:20G", "5G")
    c.stop("agent-n1", signal.SIGKILL)
    for process in mps_processes(c):
        process.kill()
    c.cancel(job)
    # The daemon's pid now belongs to someone else, and /run has not been emptied.
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as bystander:
        identities = paths(c).run_dir / "jobs" / job / "mps" / "processes"
        identities.write_text(f"{bystander.pid} {identities.read_text().partition(' ')[2]}")
        edit = "UPDATE jobs SET job = json_set(job, '$.boot_id', 'an earlier one')"
        edit_ledger(c, edit)
        c.start("agent-n1")
        try:
            assert c.record(job)["end"] == "lost"
            wait_until_clean(c)
            assert bystander.poll() is None
        finally:
            bystander.kill()


def test_a_corrupt_ledger_is_rebuilt_from_slurm(c):
    job = Console(c, "--gres=gpu_mem:20G")
    pid = job.start_holding("10G")
    job.run("sleep 1")  # No more than a second may go unseen in a job's slowdown.
    c.stop("agent-n1", signal.SIGKILL)
    for file in paths(c).state_dir.glob("ledger.sqlite*"):
        file.write_bytes(os.urandom(8192))
    c.start("agent-n1")
    c.wait_for(lambda: ledger_ids(c) == [int(job.job)])
    assert gpu_of(c, pid)[1]["error"] == 0
    job.run(hold("15G"))
    record = job.record()
    assert (record["end"], record.get("slowdown")) == ("over_limit", None)
    wait_until_clean(c)


def test_a_full_disk_refuses_new_fractions_and_spares_running_ones(c):
    job = Console(c, "--gres=gpu_mem:20G")
    with disk_full(c):
        other_jobs_run(c)
        assert "ledger.sqlite" in refusal(c)
        assert "state-dir" in sites.errors(c, "slurm-fraction", "check", "--node=n1")
        c.wait_for(lambda: "is unfit: cannot write" in c.out("scontrol", "show", "node", "n1"))
        job.run(f"{hold('15G')} & {hold('15G')}; wait")
        assert job.record()["end"] == "over_limit"
    wait_until_clean(c)
    c.wait_for(lambda: "is unfit" not in c.out("scontrol", "show", "node", "n1"))


def test_without_a_driver_fractions_are_refused(c):
    c.stop("agent-n1")
    c.driver.set_loaded("n1", False)
    try:
        c.start("agent-n1")
        assert "Driver Not Loaded" in refusal(c)
        other_jobs_run(c)
    finally:
        c.driver.set_loaded("n1", True)
    assert c.out("srun", "--gres=gpu_mem:10G", "bash", "-c", attempt("12G")) == "12G=3"


@pytest.mark.parametrize(
    ("control", "cause"),
    [("set_lost", "GPU is lost"), ("set_exclusive", "-c DEFAULT"), ("set_mig", "MIG mode")],
)
def test_a_gpu_that_cannot_be_shared_is_named_with_the_cause(c, control, cause):
    c.run("srun", "--gres=gpu_mem:10G", "true")
    getattr(c.driver, control)("n1", 0, True)
    try:
        assert cause in refusal(c)
    finally:
        getattr(c.driver, control)("n1", 0, False)


def test_a_hung_gpu_and_a_frozen_daemon_do_not_stall_the_other_gpu(c):
    stuck = Console(c, "--gres=gpu_mem:70G")
    daemon = only_daemon(c)
    os.kill(daemon.pid, signal.SIGSTOP)
    c.driver.set_hung("n1", 0)
    try:
        job = c.sbatch("--gres=gpu_mem:20G", script=f"{hold('15G')} & {hold('15G')}; wait")
        assert c.record(job)["end"] == "over_limit"
        stuck.finish()
    finally:
        c.driver.set_hung("n1", 0, False)
    assert "drain" not in c.node_state("n1")
    wait_until_clean(c)
    assert not Process.find(daemon.pid)


@contextlib.contextmanager
def without_slurmctld(c):
    """Meanwhile Slurm's commands give up so soon that a slurmctld on a busy machine might be too slow."""
    conf = c.sandbox.slurm_conf
    text = conf.read_text()
    c.stop("slurmctld")
    conf.write_text(text.replace("MessageTimeout=30", "MessageTimeout=3"))
    yield
    # A command may be reading the file.
    (draft := conf.with_suffix(".draft")).write_text(text)
    shutil.copymode(conf, draft)
    draft.replace(conf)
    c.start("slurmctld")


def test_a_job_whose_prolog_cannot_reach_slurmctld_waits_for_its_limit(make_cluster):
    # The site's prolog runs first, and lets the test take slurmctld away before ours.
    gate = "#!/bin/sh\ntouch @DIR@/work/in-$SLURM_JOB_ID\nuntil [ -e @DIR@/work/go ]; do sleep 0.1; done\n"
    c = make_cluster(driver=580, nodes=1, files={"gate": gate}, slurm_conf="Prolog=@ETC@/gate")
    fraction = c.sbatch("--gres=gpu_mem:10G", script=attempt("12G"))
    whole = c.sbatch("--gres=gpu:1", script=attempt("70G"))
    c.wait_for(lambda: len(list(c.work.glob("in-*"))) == 2)
    with without_slurmctld(c):
        c.write("go", "")
        c.wait_for(lambda: len(list(paths(c).run_dir.glob("jobs/*/undecided"))) == 2)
    c.wait_output(fraction, "12G=3")
    c.wait_output(whole, "70G=0")
    wait_until_clean(c)


@pytest.fixture
def without_prolog(make_cluster):
    """As for a requeued job that starts again on the same node within two minutes."""
    c = make_cluster(nodes=1)
    with skipping(c, "prolog"):
        yield c


def test_a_job_whose_prolog_slurm_skips_is_still_limited(without_prolog):
    c = without_prolog
    job = c.sbatch("--gres=gpu_mem:10G", script=attempt("12G"))
    assert c.record(job)["cap"] == "hard"
    assert c.output(job).split() == ["12G=3"]

    (c.etc / "fraction" / "task_prolog").write_text("#!/bin/sh\n")
    job = c.sbatch("--gres=gpu_mem:10G", script=f"{hold('12G')}; echo stopped; sleep 600")
    c.wait_output(job, "stopped\n")
    c.wait_for(lambda: c.driver.gpu("n1", 0)["limits"])
    c.cancel(job)
    assert c.record(job)["cap"] == "hard"


def test_a_job_that_is_cancelled_before_it_checks_in_does_not_start(without_prolog):
    c = without_prolog
    script = c.etc / "fraction" / "task_prolog"
    pause = f"touch {c.work}/in; until [ -e {c.work}/go ]; do sleep 0.05; done"
    script.write_text(script.read_text().replace("\n", f"\n{pause}\n", 1))
    job = c.sbatch("--gres=gpu_mem:10G", script=attempt("12G"))
    c.wait_for((c.work / "in").exists)
    # So that the cancellation is slow to reach the node.
    c.freeze("slurmd-n1")
    c.run("scancel", job)
    c.write("go", "")
    said = c.wait_for(lambda: c.output(job))
    c.thaw("slurmd-n1")
    assert "has not admitted this job" in said
    assert "12G=" not in c.output(job)


def test_a_requeued_job_does_not_start_on_what_a_dead_agent_left_of_its_last_run(without_prolog):
    c = without_prolog
    job = c.sbatch("--gres=gpu_mem:10G", "--open-mode=append", script=f"{attempt('12G')}; sleep 600")
    c.wait_output(job, "12G=3")
    c.stop("agent-n1", signal.SIGKILL)
    c.run("scontrol", "requeue", job)
    c.wait_state(job, "PENDING")
    c.hurry(job)

    def is_checking_in(process):
        return f"\0task\0{paths(c).run_dir}\0" in read_proc(process.pid, "cmdline")

    c.wait_for(lambda: any(map(is_checking_in, Process.all())) or c.output(job).count("12G=") == 2)
    assert c.output(job).count("12G=") == 1
    c.start("agent-n1")
    c.wait_for(lambda: c.output(job).count("12G=") == 2)
    assert c.output(job).count("12G=3") == 2


def test_a_requeued_job_whose_epilog_was_missed_too_is_admitted_anew(without_prolog):
    c = without_prolog
    script = f"{attempt('12G')}; [ $SLURM_RESTART_COUNT ] || sleep 600"
    job = c.sbatch("--gres=gpu_mem:10G", "--open-mode=append", script=script)
    c.wait_output(job, "12G=3")
    with skipping(c, "epilog"):
        c.run("scontrol", "requeue", job)
        c.wait_state(job, "PENDING")
    c.hurry(job)
    assert c.wait_ended(job) == "COMPLETED"
    assert c.output(job).count("12G=3") == 2
    assert c.log("agent-n1").count(f"job {job}: admitted") == 2
    assert c.record(job)["end"] == "ok"
    wait_until_clean(c)


def test_an_agent_that_starts_without_slurmctld_still_gives_the_hard_level(make_cluster):
    c = make_cluster(nodes=1, gpus=1)
    c.stop("agent-n1")
    with without_slurmctld(c):
        before = len(c.log("agent-n1"))
        c.start("agent-n1")
        c.wait_for(lambda: "scontrol" in c.log("agent-n1")[before:])
    c.wait_for(lambda: "SlurmdStartTime=None" not in c.out("scontrol", "show", "nodes"))
    assert c.out("srun", "--gres=gpu_mem:10G", "printenv", "SLURM_FRACTION_LEVEL") == "hard"


def test_a_job_waits_for_its_level_when_slurmctld_goes_just_after_the_look_up(make_cluster, public_tmp):
    gone, scontrol = public_tmp / "gone", public_tmp / "scontrol"
    public_tmp.chmod(0o755)
    gone.touch()
    real = shutil.which("scontrol")
    scontrol.write_text(f'#!/bin/sh\n[ "$*" = "show config" -a -e {gone} ] && exit 1\nexec {real} "$@"\n')
    scontrol.chmod(0o755)
    c = make_cluster(nodes=1, gpus=1, fraction={"paths": {"slurm_bin": str(public_tmp)}})
    job = c.sbatch("--gres=gpu_mem:10G", "--no-requeue", script="echo $SLURM_FRACTION_LEVEL")
    c.wait_for((paths(c).run_dir / "jobs" / job / "undecided").exists)
    gone.unlink()
    assert c.wait_ended(job) == "COMPLETED"
    assert c.output(job).split() == ["hard"]


def test_an_owner_cannot_requeue_their_way_out_of_the_limit(c):
    job = c.sbatch("--gres=gpu_mem:10G", "--open-mode=append", script=f"{attempt('12G')}; sleep 600")
    c.wait_output(job, "12G=3")
    c.run("scontrol", "requeue", job)
    c.wait_state(job, "PENDING")
    c.hurry(job, user=c.alice)
    c.wait_for(lambda: c.output(job).count("12G=") == 2)
    assert c.output(job).count("12G=3") == 2


def test_where_slurm_makes_no_job_cgroups_the_level_falls_to_watched(make_cluster):
    c = make_cluster(nodes=1, gpus=1, edit=lambda sandbox: (sandbox.etc / "plugstack.conf").write_text(""))
    for _ in range(2):
        said = c.out(
            "srun", "--gres=gpu_mem:10G", "bash", "-c", f"echo $SLURM_FRACTION_LEVEL; {attempt('12G')}"
        )
        assert said.split() == ["watched", "12G=3"]
    assert c.log("agent-n1").count("set ProctrackType=proctrack/cgroup") == 1


def test_an_agent_learns_its_nodes_name_from_the_first_prolog(make_cluster):
    def one_node_per_host(sandbox):
        sandbox.fraction_yaml.write_text(sandbox.fraction_yaml.read_text().replace("%n", "n1"))

    c = make_cluster(driver=580, nodes=1, edit=one_node_per_host)
    c.stop("agent-n1")
    (paths(c).state_dir / "node").write_text("former-name")
    agent = f"slurm-fraction agent --config {c.etc}/fraction/fraction.yaml"
    twice = c.popen("sh", "-c", f"{agent} && {agent}", user=c.admin, env=c.driver.environment("n1"))
    # A prolog waits long enough for one start of the agent, but on a busy machine not for two.
    assert any("is serving former-name" in line for line in twice.stderr)
    assert c.out("srun", "--gres=gpu_mem:10G", "bash", "-c", attempt("12G")) == "12G=3"
    assert (paths(c).state_dir / "node").read_text() == "n1"


@pytest.mark.parametrize("command", [["srun"], ["salloc", "srun"]], ids=" ".join)
def test_a_refused_srun_fails_and_its_job_ends(c, command):
    c.driver.set_exclusive("n1", 0)
    c.driver.set_exclusive("n1", 1)
    try:
        done = c.run(command[0], "--gres=gpu_mem:10G", *command[1:], "echo", "ran", check=False)
        assert (bool(done.returncode), "ran" in done.stdout.split()) == (True, False)
        assert "compute mode" in done.stdout + done.stderr
        c.run("salloc", "--gres=gpu_mem:10G", "--no-shell", check=False)
        c.wait_for(lambda: not c.out("squeue", "--noheader"), "an idle allocation to be cancelled")
    finally:
        c.driver.set_exclusive("n1", 0, False)
        c.driver.set_exclusive("n1", 1, False)


def test_a_daemon_is_not_lost_when_its_job_is_cancelled_under_a_dying_agent(c):
    job = Console(c, "--gres=gpu_mem:20G")
    daemon = only_daemon(c)
    c.stop("agent-n1", signal.SIGKILL)
    c.cancel(job.job)
    # The prolog of a job that was cancelled while the agent set it up gets here after the job has ended.
    late = {"SLURM_JOB_ID": job.job, "SLURM_JOB_UID": "0", "SLURMD_NODENAME": "n1", "SLURM_JOB_GPUS": "0"}
    c.run(c.etc / "fraction" / "prolog.d" / "50-slurm-fraction", user=c.admin, env=late)
    c.start("agent-n1")
    wait_until_clean(c)
    assert not daemon.alive()


def test_the_log_of_a_jobs_daemon_is_cut_back(c):
    job = Console(c, "--gres=gpu_mem:20G")
    log = paths(c).run_dir / "jobs" / job.job / "mps" / "log" / "daemon.log"
    with log.open("a") as file:
        file.write("x" * (5 << 20))
    c.wait_for(lambda: log.stat().st_size < 1 << 20)


def test_an_agent_whose_metrics_port_is_taken_still_runs_fractions(c):
    settings = c.etc / "fraction" / "fraction.yaml"
    text = settings.read_text()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings.write_text(f"{text}\nmetrics_listen: 127.0.0.1:{taken.getsockname()[1]}\n")
        try:
            c.restart("agent-n1")
            assert c.out("srun", "--gres=gpu_mem:10G", "echo", "ran") == "ran"
            c.wait_for(lambda: "going on without metrics" in c.log("agent-n1"))
        finally:
            settings.write_text(text)
            c.restart("agent-n1")
