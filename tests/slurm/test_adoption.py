"""A site with hooks of its own follows the admin's guide, in and out again."""

import re

from support import sites
from support.guide import follow

JOB_SUBMIT = """\
function slurm_job_submit(job)
    if job.name == "banned" then
        slurm.log_user("the site bans this name")
        return slurm.ERROR
    end
    job.comment = "%s"
    return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
return slurm.SUCCESS
"""
CLI_FILTER = """\
function slurm_cli_setup_defaults(options) options["time"] = "17" return slurm.SUCCESS end
function slurm_cli_pre_submit() return slurm.SUCCESS end
function slurm_cli_post_submit() return slurm.SUCCESS end
"""
NOTE = '#!/bin/sh\necho "$SLURM_JOB_ID %s" >>@DIR@/hooks.log\n'


def assert_site_hooks_work(c, *options):
    job = c.sbatch(*options, script="printenv SITE_TASK")
    assert c.wait_ended(job) == "COMPLETED"
    assert c.output(job) == "yes\n"
    assert (c.squeue(job, "Comment"), c.squeue(job, "TimeLimit")) == ("site", "17:00")
    ran = [
        line.split()[1] for line in (c.dir / "hooks.log").read_text().splitlines() if line.split()[0] == job
    ]
    assert ran == ["second", "first", "epilog"]
    assert "the site bans" in c.run("sbatch", "-Jbanned", *options, "--wrap=true", check=False).stderr
    return job


def customise(sandbox):
    with (sandbox.etc / "site_task_prolog").open("a") as file:
        file.write("echo export SITE_TASK=yes\n")
    # The guide has the admin write all but the sandbox's own paths.
    paths = re.search(r"(?m)^paths:\n(?: .*\n)+", sandbox.fraction_yaml.read_text())[0]
    (sandbox.etc / "fraction.yaml").write_text(paths + "mix_whole_gpus: true\n")


def test_adopt_run_and_remove(make_cluster):
    c = make_cluster(
        site="stock",
        nodes=1,
        gpu_memory_mib=81559,
        slurm_conf="JobSubmitPlugins=lua\nCliFilterPlugins=lua\nProlog=@ETC@/prolog.d/*\nEpilog=@ETC@/epilog",
        files={
            "job_submit.lua": JOB_SUBMIT % "site",
            "cli_filter.lua": CLI_FILTER,
            "prolog.d/10": NOTE % "first",
            "prolog.d/20": NOTE % "second",
            "epilog": NOTE % "epilog",
        },
        edit=customise,
    )
    stock = sites.contents(c.etc)
    bystander = c.sbatch("--gres=gpu:1")
    c.wait_state(bystander, "RUNNING")

    follow(c, "Configure")
    follow(c, "Start")
    fraction = assert_site_hooks_work(c, "--gres=gpu_mem:20G")
    assert c.record(fraction)["limit_mib"] == "20480"
    assert (
        c.run("srun", "--gres=gpu_mem:20G", "slurm-fraction", "probe", "hold", "30G", check=False).returncode
        == 3
    )
    assert_site_hooks_work(c)

    follow(c, "Remove")
    assert c.state(bystander) == "RUNNING"
    assert {**sites.contents(c.etc), "fraction.yaml": None} == {**stock, "fraction.yaml": None}
    assert_site_hooks_work(c, "--gres=gpu:1")
    assert c.run("sbatch", "--gres=gpu_mem:20G", "--wrap=true", check=False).returncode


def test_queued_fractions_hold_the_layout_and_the_sites_script_still_reloads(make_cluster):
    c = make_cluster(nodes=1, slurm_conf="JobSubmitPlugins=lua", files={"job_submit.lua": JOB_SUBMIT % "old"})
    job = c.sbatch("--hold", "--gres=gpu_mem:20G")
    before, settings = sites.contents(c.etc), c.sandbox.fraction_yaml.read_text()

    def configure(more, action="--apply"):
        changed = c.write("changed.yaml", settings + more)
        return c.run("slurm-fraction", "configure", "--config", changed, action, user=c.admin, check=False)

    for refused, cause in [
        (configure("shard_size: 1G\n"), "change the shard size from 256 to 1024 MiB"),
        (configure("nodes: [{names: n1, sm_gpus: [1]}]\n"), "change the GPU types, shards or modes of n1"),
        (configure("", "--remove"), "remove slurm-fraction"),
    ]:
        assert refused.returncode == 1
        assert f"will not {cause} under the fractional jobs {job}" in refused.stderr
    assert sites.contents(c.etc) == before

    assert configure("profiles: {small: 'gpu_mem:4G'}\n").returncode == 0
    script = c.etc / "job_submit.lua"

    def reloaded():
        # slurmctld compares times in whole seconds.
        script.write_text(script.read_text().replace('"old"', '"new"'))
        submitted = c.run(
            "sbatch", "--parsable", "--hold", "--gres=gpu_mem:small", "--wrap=true", check=False
        )
        return submitted.returncode == 0 and c.squeue(submitted.stdout.strip(), "Comment") == "new"

    c.wait_for(reloaded, "slurmctld to load the edited script")
    c.cancel()
    assert configure("shard_size: 1G\n").returncode == 0
