"""An srun that cli_filter starts again takes signals and ends as it does with a whole GPU."""

import os
import signal

import pytest

#: srun's options for a whole GPU. With a size beside them, srun must start again.
OPTIONS = ["-n1", "--gpus-per-task=1"]
TASK = """#!/usr/bin/python3 -u
import os, signal
watched = {signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGHUP}
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
signal.alarm(60)  # A signal that never arrives must fail the test, not hang it.
print(os.getpid())
while True:
    print(signal.sigwait(watched).name)
"""


def state(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


@pytest.fixture(scope="module")
def c(watched_cluster):
    watched_cluster.write("signals", TASK)
    return watched_cluster


def steps(c):
    """The start of an srun in a whole-GPU job, and of one in a fraction."""
    jobs = [c.sbatch("-n1", f"--gres={gres}") for gres in ("gpu:1", "gpu_mem:4G")]
    for job in jobs:
        c.wait_state(job, "RUNNING")
    return [["srun", f"--jobid={job}", "--overlap", *OPTIONS] for job in jobs]


def signalled(c, srun, last):
    """What the task hears of several signals to srun's pid, and how srun ends after the last."""
    client = c.popen(*srun, "--disable-status", "./signals")
    task, heard = int(client.stdout.readline()), []
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR1, signal.SIGINT):
        client.send_signal(number)
        heard.append(client.stdout.readline().strip())
    client.send_signal(signal.SIGSTOP)
    c.wait_for(lambda: state(client.pid) == "T", "srun to stop")
    os.kill(task, signal.SIGHUP)
    client.send_signal(signal.SIGCONT)
    heard.append(client.stdout.readline().strip())
    client.send_signal(last)
    status = client.wait(60)
    c.wait_for(lambda: state(task) is None, "the task to end")
    return heard, status


def test_signals_to_a_step(c):
    whole, fraction = steps(c)
    for last in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL):
        heard, status = signalled(c, fraction, last)
        assert (heard, status) == signalled(c, whole, last)
        assert heard == ["SIGUSR1", "SIGUSR2", "SIGUSR1", "SIGINT", "SIGHUP"]
        assert status != 0


def test_signals_to_an_srun_that_makes_its_own_job(c):
    whole, fraction = (
        signalled(c, ["srun", *OPTIONS, *size], signal.SIGTERM) for size in ([], ["--gres=gpu_mem:4G"])
    )
    assert fraction == whole


def test_a_signal_withdraws_a_job_that_waits(c):
    def withdrawn(*size):
        client = c.popen("srun", "--begin=now+1hour", *OPTIONS, *size, "true")
        job = next(line for line in client.stderr if "queued" in line).split()[2]
        # srun itself can miss a signal that comes between that message and its wait.
        c.wait_state(job, "PENDING")
        c.wait_for(lambda: state(client.pid) == "S", "srun to wait")
        client.terminate()
        return client.wait(60), c.wait_ended(job)

    assert withdrawn("--gres=gpu_mem:4G") == withdrawn()


def test_a_script_kills_its_step_and_gets_each_status(c):
    srun = f"srun {' '.join(OPTIONS)}"
    script = f"""
        exec 2>/dev/null
        export LUA_PATH='/nowhere/?.lua' LUA_CPATH='/nowhere/?.so'
        {srun} ./signals >pid-$SLURM_JOB_ID &
        until [ -s pid-$SLURM_JOB_ID ]; do kill -0 $! || exit; sleep 0.1; done
        kill $!; wait $!; echo $?
        {srun} sh -c 'exit 7'; echo $?
        {srun} sh -c 'kill -USR1 $$'; echo $?
        echo '0 echo %t "a b"' >tasks-$SLURM_JOB_ID
        {srun} --multi-prog tasks-$SLURM_JOB_ID '' c
    """
    jobs = [c.sbatch("-n1", f"--gres={gres}", script=script) for gres in ("gpu:1", "gpu_mem:4G")]
    for job in jobs:
        c.wait_ended(job)
    assert c.output(jobs[1]) == c.output(jobs[0])
    assert c.output(jobs[1]).split()[:3] == ["137", "7", "138"]
