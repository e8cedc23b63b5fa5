"""Reloads, however quickly they follow each other, end no agent and harm no job."""

import itertools
import os
import signal
import time

import pytest
from support.node import edit_settings, hold, reload_agent

from slurm_fraction.core import agent_client, config_file
from slurm_fraction.node.runtime.settings import digest
from slurm_fraction.slurm.jobs import gres_detail
from slurm_fraction.slurm.jobs.lookup import Lookup


@pytest.fixture(scope="module")
def c(make_module_cluster):
    return make_module_cluster(driver=580, nodes=1)


def is_up_to_date(c):
    try:
        in_force = agent_client.ask(c.sandbox.run_dir("n1") / "agent.sock", "ping", 30)["settings"]
    except OSError:
        return False
    return in_force == digest(config_file.load(c.sandbox.installed_yaml))


def test_a_new_sample_interval_needs_no_fresh_start(c):
    edit_settings(c, sample_interval=0.3)
    reload_agent(c, "reloaded the settings")
    assert is_up_to_date(c)


def test_a_reload_during_a_fresh_start_is_neither_fatal_nor_lost(c):
    agent = c.pid("agent-n1")
    for ceiling in range(80, 100):
        edit_settings(c, max_gpu_sm=ceiling)
        os.kill(agent, signal.SIGHUP)
        time.sleep(0.1)
    c.wait_for(lambda: is_up_to_date(c))
    assert "starting afresh" in c.log("agent-n1")
    assert c.pid("agent-n1") == agent


@pytest.mark.parametrize("tasks", [24, pytest.param(400, marks=pytest.mark.slow)])
def test_fresh_starts_under_an_array_cost_no_job_its_run_or_its_record(c, tasks):
    before = c.log("agent-n1").count("starting afresh")
    array = c.sbatch("--gres=gpu_mem:8G", f"--array=1-{tasks}%6", script=hold("1G", 0.2))
    for ceiling in itertools.cycle([50, 60, 70]):
        if not c.out("squeue", "--noheader", "--format=%i"):
            break
        assert "refused" not in c.log("agent-n1")
        assert set(c.out("squeue", "--noheader", "--Format=RestartCnt").split()) <= {"0"}
        edit_settings(c, max_gpu_sm=ceiling)
        os.kill(c.pid("agent-n1"), signal.SIGHUP)
        time.sleep(1)
    c.wait_for(lambda: c.sacct(array, "AdminComment").count(";end=") == tasks)
    assert c.sacct(array, "AdminComment").count(";end=ok") == tasks
    assert c.sacct(array, "State").split() == ["COMPLETED"] * tasks
    assert c.log("agent-n1").count("starting afresh") > before


def test_a_job_that_ends_during_a_look_up_is_not_taken_for_one_that_lost_its_shards(c, client, monkeypatch):
    job, listed = c.sbatch("--gres=gpu_mem:8G"), gres_detail.listed
    c.wait_state(job, "RUNNING")

    def after_its_end(*arguments):
        c.cancel(job)
        return listed(*arguments)

    monkeypatch.setattr(gres_detail, "listed", after_its_end)
    lookup = Lookup(client)
    lookup._has_json = False
    assert lookup.job(int(job)).state == "CANCELLED"
