"""A script does the same under `sbatch --gres=SIZE` as with whole GPUs, on two nodes of two GPUs."""

import re

import pytest

SIZE = "--gres=gpu_mem:10G"
VARIABLES = 'echo "n=${SLURM_NTASKS-none},${SLURM_NPROCS-none} c=${SLURM_CPUS_PER_TASK-none}"'


@pytest.fixture(scope="module")
def c(make_module_cluster):
    return make_module_cluster(nodes=2, gpus=2, driver=580, fraction={"several_gpus": True})


def script(c, header, body="true"):
    directives = [f"#SBATCH {line}" for line in header.split(";")]
    return c.write("same.sh", "\n".join(["#!/bin/bash", *directives, "set -e", body, ""]))


def run_both(c, header, body):
    """The lines that the script prints, which must not depend on the size."""
    path, outputs = script(c, header, body), []
    for size in ([], [SIZE]):
        job = c.out("sbatch", "--parsable", *size, path)
        assert set(c.wait_ended(job).split()) == {"COMPLETED"}, c.output(job)
        assert ("shard" in c.squeue(job, "tres-alloc")) == bool(size)
        outputs.append([line for line in c.output(job).splitlines() if not line.startswith("srun:")])
    assert outputs[1] == outputs[0]
    return outputs[1]


def ranks(*steps):
    return "\n".join(f"srun {options} echo | wc -l" for options in steps)


@pytest.mark.parametrize(
    ("header", "steps", "counts"),
    [
        ("--gres=gpu:1 -c8", ["", "--ntasks-per-node=2 -c4", "-c2"], "1 2 4"),
        ("-N2 --gres=gpu:2 -c8", ["", "--ntasks-per-node=2 -c4", "-c2", "-N1"], "2 4 8 1"),
        ("-N2 --gres=gpu:2 -c1", ["", "-n1"], "2 1"),
        ("--gres=gpu:2 -c3", ["", "-c1", "-n2 -c1"], "1 3 2"),
        ("--gres=gpu:2 --cpus-per-gpu=2", ["", "--ntasks-per-node=2"], "1 2"),
    ],
)
def test_without_a_count_of_tasks_each_step_counts_its_own(c, header, steps, counts):
    if "gpu:2" in header:
        c.require_release(23, 11)
    found = run_both(c, header, f"{VARIABLES}\n{ranks(*steps)}")
    assert found[0].startswith("n=none,none")
    if c.release >= (26, 5):
        assert found[1:] == counts.split()


def test_a_job_inherits_the_count_of_the_job_that_submits_it(c):
    path, outputs = script(c, "--gres=gpu:1 -c4", VARIABLES), []
    for size in ([], [SIZE]):
        job = c.out("sbatch", "--parsable", *size, path, env={"SLURM_NTASKS": "3"})
        c.wait_ended(job)
        outputs.append(c.output(job))
    assert outputs[1] == outputs[0] != ""


def test_the_steps_of_an_salloc_count_their_own_tasks(c):
    body = f"{VARIABLES}\n{ranks('', '--ntasks-per-node=2 -c4', '-c2')}"
    whole, fraction = (
        c.out("salloc", "-Q", "-c8", gres, "sh", "-c", body) for gres in ("--gres=gpu:1", SIZE)
    )
    assert fraction == whole


#: Each step waits until the other has started, and says which GPUs it has.
SIDE_BY_SIDE = """
export met=$(mktemp -d -p .)
for i in a b; do
    srun -n1 --exact sh -c 'touch $met/$SLURM_STEP_ID
        timeout 90 sh -c "until [ \\$(ls $met | wc -l) = 2 ]; do sleep 0.1; done" &&
        slurm-fraction probe info' &
done | grep -o 'GPU-[0-9a-f-]*' | sort | uniq -c | awk '{print $1}'
"""


@pytest.mark.parametrize(
    "header",
    [
        "--ntasks=2 --gpus-per-task=1",
        "-N1 --ntasks-per-node=2 --gpus-per-task=1 -c2",
        "-n2 --tres-per-task=gres/gpu:1",
    ],
)
def test_steps_of_one_task_run_side_by_side_on_a_gpu_each(c, header):
    c.require_release(23, 11)
    assert run_both(c, header, SIDE_BY_SIDE) == ["1", "1"]


def test_so_do_the_steps_of_an_salloc(c):
    c.require_release(26, 5)
    for size in ([], [SIZE]):
        assert c.out("salloc", "-Q", "-n2", "--gpus-per-task=1", *size, "bash", "-c", SIDE_BY_SIDE) == "1\n1"


@pytest.mark.parametrize(
    ("header", "nodes"),
    [("-n4 --gpus-per-task=1", 2), ("--gpus=4", 2), ("--gpus=2", 1), ("-n2 -c100 --gpus-per-task=1", 2)],
)
def test_a_job_takes_the_fewest_nodes_that_hold_its_gpus(c, header, nodes):
    c.require_release(23, 11)
    body = "echo $SLURM_JOB_NUM_NODES; srun sh -c 'echo $SLURM_NODEID $SLURM_GPUS_ON_NODE' | sort"
    assert run_both(c, header, body)[0] == str(nodes)


def test_a_direct_srun_takes_as_many_nodes(c):
    c.require_release(23, 11)
    for size in ([], [SIZE]):
        said = c.out("srun", "-n4", "--gpus-per-task=1", *size, "printenv", "SLURM_NODEID")
        assert sorted(said.split()) == ["0", "0", "1", "1"]


def test_a_job_takes_the_nodes_that_its_tasks_need(c):
    assert run_both(c, "--gres=gpu:1 -n200", "echo $SLURM_JOB_NUM_NODES $SLURM_NTASKS") == ["2 200"]
    assert run_both(c, "--gres=gpu:1 -n3 -c50", f"echo $SLURM_JOB_NUM_NODES; {ranks('')}") == ["2", "3"]


def test_gpus_that_do_not_divide_among_the_nodes_are_refused(c):
    c.require_release(23, 11)
    refused = c.run("sbatch", SIZE, script(c, "--gpus=3"), check=False)
    assert "add --nodes=3, or ask for 4 GPUs" in refused.stderr


def held(c, *words, **how):
    """What each component of a held job asks for: `gpu`, `shard`, or nothing."""
    job = c.out("sbatch", "--parsable", "--hold", *words, **how)
    fields = "HetJobOffset:9,tres-per-node:99,tres-per-job:99,tres-per-task:99"
    lines = sorted(c.out("squeue", "--noheader", f"--jobs={job}", f"--Format={fields}").splitlines())
    c.cancel(job)
    return ["+".join(sorted(set(re.findall("gpu|shard", line)))) for line in lines]


@pytest.mark.parametrize(
    "header",
    ["--gres=gpu:1;hetjob;-n2", "-n2;hetjob;-G 1;hetjob;--gres=none", "--gpus-per-node=1;hetjob;-n1"],
)
def test_a_component_that_asks_for_no_gpu_gets_none(c, header):
    path = script(c, header)
    expected = [kind.replace("gpu", "shard") for kind in held(c, path)]
    assert set(expected) == {"shard", ""}
    assert held(c, SIZE, path) == expected
    assert held(c, path, env={"SBATCH_GRES": "gpu_mem:10G"}) == expected
    refused = c.run("sbatch", SIZE, input=path.read_text(), check=False)
    assert "give the script as a file" in refused.stderr


def test_a_component_keeps_a_size_that_is_its_own_or_that_no_other_claims(c):
    assert held(c, SIZE, script(c, "-n1;hetjob;-n1")) == ["shard", "shard"]
    assert held(c, SIZE, ":", SIZE, script(c, "--gres=gpu:1;hetjob;-n1")) == ["shard", "shard"]
    assert held(c, "-G1", ":", "-n2", "--wrap=true", env={"SBATCH_GRES": "gpu_mem:10G"}) == ["shard", ""]


def test_a_heterogeneous_script_runs_its_cpu_component_without_a_gpu(c):
    show = "sh -c 'echo ${SLURM_GPUS_ON_NODE-none}' | sort | xargs"
    steps = ["--het-group=1", "--het-group=0", "--het-group=0,1", "--het-group=0 --ntasks-per-node=2 -c1"]
    body = "\n".join([VARIABLES, *(f"srun {options} {show}" for options in steps)])
    found = run_both(c, "--gres=gpu:1 -c2;hetjob;-n2 -c1", body)
    assert found[1:] == ["none none", "1", "1 none none", "1 1"]
    body = f"srun --het-group=0 {show}; srun --het-group=1 -n2 -c1 {show}"
    assert run_both(c, "-c1;hetjob;--gres=gpu:1 -c2", body) == ["none", "1 1"]


def test_the_same_gpu_may_be_named_twice(c):
    if c.release >= (26, 5):
        pytest.skip("this sbatch refuses the two options together, also for whole GPUs")
    assert run_both(c, "--gres=gpu:1;--gpus-per-node=1", "srun printenv SLURM_GPUS_ON_NODE") == ["1"]


def test_ignored_pbs_directives_add_no_gpus(c):
    text = "#!/bin/sh\n#PBS -l naccelerators=4\ntrue\n"
    path = c.write("pbs.sh", text)
    assert held(c, "--ignore-pbs", path) == [""]
    assert held(c, "--ignore-pbs", SIZE, path) == held(c, "--ignore-pbs", SIZE, input=text) == ["shard"]
    assert held(c, SIZE, path, env={"SBATCH_IGNORE_PBS": "1"}) == ["shard"]
    assert "gpu:4" in c.run("sbatch", SIZE, path, check=False).stderr
