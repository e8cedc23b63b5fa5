"""A size that is added to a script keeps the GPUs and other GRES that the script asks for."""

import re

import pytest

SIZE = "--gres=gpu_mem:4G"


@pytest.fixture(scope="module")
def c(make_module_cluster):
    def add_scratch(sandbox):
        text = re.sub(r"(?m)^GresTypes=", "GresTypes=scratch,", sandbox.slurm_conf.read_text())
        sandbox.slurm_conf.write_text(re.sub(r"\bGres=", "Gres=scratch:8,", text))

    return make_module_cluster(
        driver=580,
        gres_conf="Name=scratch Count=8 Flags=CountOnly",
        fraction={"several_gpus": False},
        edit=add_scratch,
    )


def script(*directives):
    return "".join(["#!/bin/sh\n", *(f"#SBATCH {line}\n" for line in directives), "true\n"])


def submit(c, line, text, **how):
    """What Slurm has of the job that the shell's `line` submits, or else the refusal. `$f` is the script."""
    line = line.replace("sbatch", "sbatch --parsable --hold")
    done = c.run("bash", "-c", f"f={c.write('added.sh', text)}; {line}", check=False, **how)
    if done.returncode:
        return done.stderr
    fields = c.squeue(done.stdout.strip(), "tres-per-node:200,tres-per-socket:200,comment")
    # The key stands for the job's name, which depends on how sbatch got the script.
    return [" ".join(re.sub(r"\(null\)|;key/\d+", "", fields).split())]


@pytest.mark.parametrize("gres", ["gpu:h100:1", "scratch:2", "gpu:2", "gpu:a100:1"])
def test_it_is_the_same_as_an_edit_of_the_script(c, gres):
    edited = submit(c, "sbatch $f", script(f"--gres={gres},gpu_mem:4G"))
    assert edited != submit(c, f"sbatch {SIZE} $f", script())
    text = script(f"--gres={gres}")
    for line in (
        f"sbatch {SIZE} $f",
        "sbatch --gres gpu_mem:4G $f --gres=gpu:3",
        f"sbatch {SIZE} <$f",
        "SBATCH_GRES=gpu_mem:4G sbatch $f",
    ):
        assert submit(c, line, text) == edited, line
    assert submit(c, "sbatch $f", script(f"--gres={gres}", SIZE)) == edited
    assert submit(c, f"SBATCH_GRES={gres} sbatch {SIZE} $f", script("--gres=gpu:3")) == edited
    assert submit(c, f"sbatch --gres={gres} {SIZE} --wrap=true", "") == edited


def test_the_job_runs_with_what_the_script_asks_for(c):
    job = c.out("sbatch", "--parsable", SIZE, c.write("added.sh", script("--gres=gpu:h100:1,scratch:2")))
    assert c.record(job)["req_mib"] == "4096"
    assert "scratch:2" in c.squeue(job, "tres-per-node")


def test_a_gres_that_names_gpus_replaces_the_scripts_as_ever(c):
    for gres in ("gpu:1,gpu_mem:4G", "gpu:1"):
        expected = submit(c, f"sbatch --gres={gres} $f", script())
        for line in (f"sbatch --gres={gres} $f", f"cat $f | sbatch --gres={gres}"):
            assert submit(c, line, script("--gres=gpu:2,scratch:2")) == expected


@pytest.mark.parametrize("client", ["salloc", "srun"])
def test_the_other_clients_keep_their_variables_gres(c, client):
    show = ["sh", "-c", "squeue -hj $SLURM_JOB_ID -O tres-per-node:200", "--gres=gpu:3"]
    variable = {"salloc": "SALLOC_GRES", "srun": "SLURM_GRES"}[client]
    edited = c.out(client, "--gres=scratch:2,gpu_mem:4G", *show)
    assert "scratch:2" in edited
    assert c.out(client, SIZE, *show, env={variable: "scratch:2"}) == edited


def test_each_component_keeps_its_own(c):
    text = script("--gres=gpu:1,scratch:1", "hetjob", "--gres=scratch:2")
    first_only = script("--gres=gpu:1,scratch:1,gpu_mem:4G", "hetjob", "--gres=scratch:2")
    edited = script("--gres=gpu:1,scratch:1,gpu_mem:4G", "hetjob", "--gres=scratch:2,gpu_mem:4G")
    expected = submit(c, "sbatch $f", edited)
    assert re.findall(r"scratch:\d", expected[0]) in (["scratch:1", "scratch:2"], ["scratch:2", "scratch:1"])
    assert submit(c, f"sbatch {SIZE} $f", text) == submit(c, "sbatch $f", first_only) != expected
    assert submit(c, f"sbatch {SIZE} : {SIZE} $f", text) == expected
    assert submit(c, "cat $f | sbatch", edited) == expected
    assert "give the script as a file" in submit(c, f"cat $f | sbatch {SIZE}", text.replace(",scratch:1", ""))


def test_a_component_without_a_fraction_gets_none_from_the_one_before(c):
    found = submit(c, f"sbatch --comment=mine --gpus=1 {SIZE} : -n1 $f", script())
    assert found[0].count("shard") == 1


@pytest.mark.parametrize(
    ("pipe", "others"),
    [("cat $f | sbatch {}", "--comment=mine"), ("sbatch {} <(cat $f)", "--cpus-per-gpu=2")],
)
def test_a_script_from_a_pipe_is_refused_with_the_line_to_type(c, pipe, others):
    text = script("--gres=scratch:2", others)
    line = re.search(r"write (--gres=\S+)", submit(c, pipe.format(SIZE), text))[1]
    assert line == "--gres=scratch:2,gpu_mem:4G"
    assert submit(c, pipe.format(line), text) == submit(c, f"sbatch {SIZE} $f", text)
    text = script("--gres=gpu:1", others)
    assert submit(c, pipe.format(SIZE), text) == submit(c, f"sbatch {SIZE} $f", text)
