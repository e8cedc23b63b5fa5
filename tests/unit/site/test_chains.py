"""The site's own hooks keep working beside ours, and no configured text becomes code."""

import shutil
import subprocess

import pytest
from support.sites import MODELS

from slurm_fraction.site.files import templates

#: As a directory's name, this would make the file `injected` if any quoting failed.
HOSTILE = "a b'$(touch injected)`touch injected`;touch injected;%n é"


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_hook(site, key, **env):
    done = subprocess.run([site.conf().get(key)], env=env, cwd=site.etc, capture_output=True, text=True)
    assert not (site.etc / "injected").exists()
    return done.returncode, done.stdout.split()


@pytest.fixture(params=["etc", HOSTILE])
def chained(request, make_site):
    """A site on a Slurm that runs one script per hook. Ours are replaced by ones that tell their turn."""

    def make(pattern):
        more = "".join(f'{key}="@ETC@/{name}"\n' for key, name in [("Prolog", pattern), ("Epilog", pattern)])
        site = make_site(more=more + "TaskProlog=task\n", version="22.05.8", directory=request.param).apply()
        for name in ("prolog.d/50-slurm-fraction", "epilog.d/50-slurm-fraction", "task_prolog"):
            script(site.install / name, "echo ours; exit ${OURS-0}")
        for name in ("1", "2"):
            script(site.etc / "hooks" / name, f"echo {name}; exit ${{SITE{name}-0}}")
        script(site.etc / "task", "printf site; exit ${SITE1-0}")
        return site

    return make


@pytest.mark.parametrize(
    ("pattern", "theirs"), [("hooks/1", ["1"]), ("hooks/*", ["2", "1"]), ("hooks/[12]", ["2", "1"])]
)
def test_site_prepares_first_and_cleans_up_last(pattern, theirs, chained):
    site, gpu = chained(pattern), {"SLURM_JOB_GPUS": "0"}
    assert run_hook(site, "Prolog", **gpu) == (0, [*theirs, "ours"])
    assert run_hook(site, "Epilog", **gpu) == (0, ["ours", *theirs])
    assert run_hook(site, "Prolog") == (0, [*theirs, "ours"])
    assert run_hook(site, "Epilog") == (0, theirs)
    assert run_hook(site, "Prolog", SITE1="7", **gpu) == (7, theirs)
    assert run_hook(site, "Epilog", SITE1="7", **gpu) == (7, ["ours", *theirs])
    assert run_hook(site, "Epilog", OURS="5", **gpu) == (5, ["ours", *theirs])


def test_our_exports_come_last_and_on_their_own_line(chained):
    site = chained("hooks/1")
    assert run_hook(site, "TaskProlog") == (0, ["site", "ours"])
    assert run_hook(site, "TaskProlog", SITE1="3") == (3, ["site"])


def test_newer_slurm_gets_lines_instead_of_wrappers(make_site):
    site = make_site(more="Prolog=/p1\nProlog=/p.d/*\nEpilog=/e1\nEpilog=/e2\n").apply()
    lines = {key: [line.get(key) for line in site.conf().setting(key)] for key in ("Prolog", "Epilog")}
    assert lines == {
        "Prolog": ["/p1", "/p.d/*", f"{site.install}/prolog.d/50-slurm-fraction"],
        "Epilog": [f"{site.install}/epilog.d/50-slurm-fraction", "/e1", "/e2"],
    }


@pytest.mark.parametrize(
    ("site", "flags"),
    [
        ("", "NoHold"),
        ("PrologFlags=Serial\n", "Serial,NoHold"),
        ("PrologFlags=NoHold\n", "NoHold"),
        ("PrologFlags=DeferBatch\n", "DeferBatch,Alloc"),
        ("PrologFlags=ForceRequeueOnFail\n", "ForceRequeueOnFail"),
        ("PrologFlags=RunInJob\n", "RunInJob"),
        ("PrologFlags=x11\n", "x11"),
        ("PrologFlags=serial,alloc\n", "serial,alloc"),
    ],
)
def test_prolog_flags(site, flags, make_site):
    assert make_site(more=site).apply().conf().get("PrologFlags") == flags


def test_defer_batch_needs_no_other_flag_where_it_implies_alloc(make_site):
    site = make_site(more="PrologFlags=DeferBatch\n", version="26.05.2").apply()
    assert (site.conf().get("PrologFlags"), site.findings()) == ("DeferBatch", [])


def test_hooks_env_holds_paths_as_data(make_site):
    site = make_site(directory=HOSTILE).apply()
    shown = subprocess.check_output(
        ["sh", "-c", '. ./hooks.env; echo "$SF_CONFIG"'], cwd=site.install, text=True
    )
    assert shown == f"{site.install}/fraction.yaml\n"
    assert not (site.install / "injected").exists()


def test_unit_says_where_slurm_conf_and_mps_are(make_site):
    site = make_site(fraction=MODELS + "paths: {mps_bin: /opt/nvidia/bin}\n").apply()
    start = f"\nExecStart=/usr/bin/env SLURM_CONF={site.slurm_conf} PATH=/opt/nvidia/bin:"
    assert start in site.text("fraction/slurm-fraction-agent.service")


def test_unit_arguments_are_quoted_for_systemd():
    assert templates.unit_word('/a b/"$X%n') == r'"/a b/\"$$X%%n"'


SITE_RULES = """#!/usr/bin/lua
function slurm_job_submit(job)
    if job.name == "banned" then return 99 end
    job.tres_per_node = job.tres_per_node or "gres/gpu_mem:10G"
    return slurm.SUCCESS
end
function slurm_job_modify() return 98 end
return slurm.SUCCESS"""


def in_lua(site, name, code):
    """Load one of Slurm's scripts as Slurm does, with our plugin replaced by one that reports what it saw."""
    lua = shutil.which("lua") or shutil.which("lua5.1") or pytest.skip("needs Lua")
    modules = {"job_submit.lua": "submit/new_job.lua", "cli_filter.lua": "client/filter.lua"}
    ours = site.install / "lua" / modules[name]
    if ours.exists():
        ours.write_text("return function(job) print(job.tres_per_node) end")
    program = f"slurm = {{SUCCESS = 0}} assert(dofile(arg[1]) == 0) {code}"
    done = subprocess.run([lua, "-", site.etc / name], input=program, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("directory", ["etc", HOSTILE])
def test_sites_lua_rules_come_first_and_can_refuse(directory, make_site):
    files = {"job_submit.lua": SITE_RULES}
    site = make_site(more="JobSubmitPlugins=lua\n", files=files, directory=directory).apply()
    calls = (
        "print(slurm_job_submit{}) print(slurm_job_submit{name = 'banned'}) print(slurm_job_modify({}, {}))"
    )
    assert in_lua(site, "job_submit.lua", calls) == ["gres/gpu_mem:10G", "0", "99", "98"]


def test_script_that_was_not_in_use_stays_off(make_site):
    site = make_site(files={"job_submit.lua": SITE_RULES}).apply()
    assert in_lua(site, "job_submit.lua", "print(slurm_job_submit{name = 'banned'})") == ["nil", "0"]


def test_rules_written_below_our_line_later_are_run_and_kept(make_site):
    site = make_site().apply()
    rules = SITE_RULES.partition("\n")[2]
    site.append(rules, "job_submit.lua")
    assert in_lua(site, "job_submit.lua", "print(slurm_job_submit{name = 'banned'})") == ["99"]
    assert in_lua(site.apply(), "job_submit.lua", "print(slurm_job_submit{name = 'banned'})") == ["99"]
    assert "add lua to JobSubmitPlugins" in site.configure("--remove")["notes"][0]
    assert site.text("job_submit.lua") == rules


def test_removal_does_not_turn_later_rules_off(make_site):
    site = make_site().apply()
    site.append(SITE_RULES.partition("\n")[2], "job_submit.lua")
    refused = site.run("configure", "--remove")
    assert (refused.exit_code, "delete our comment at" in refused.output) == (1, True)
    site.edit(' # slurm-fraction set JobSubmitPlugins "lua"', "")
    assert "rules of yours" not in str(site.configure("--remove")["notes"])
    assert site.conf().get("JobSubmitPlugins") == "lua"


def test_sites_cli_filter_is_chained(make_site):
    rules = "function slurm_cli_pre_submit(o) o.tres_per_node = 'site' return 0 end\n"
    rules += "function slurm_cli_post_submit() return 7 end\n"
    site = make_site(more="CliFilterPlugins=cli_filter/lua\n", files={"cli_filter.lua": rules}).apply()
    assert in_lua(
        site, "cli_filter.lua", "slurm_cli_pre_submit{type = 'srun'} print(slurm_cli_post_submit())"
    ) == [
        "site",
        "7",
    ]


def test_clients_work_on_a_host_without_our_files(make_site):
    site = make_site().apply()
    shutil.rmtree(site.install)
    assert in_lua(site, "cli_filter.lua", "print(slurm_cli_pre_submit{})") == ["0"]


def test_changed_settings_change_the_script_that_slurmctld_watches(make_site):
    site = make_site().apply()
    before = site.text("job_submit.lua")
    site.append("max_gpu_sm: 50\n", "fraction.yaml")
    assert site.apply().text("job_submit.lua") != before
