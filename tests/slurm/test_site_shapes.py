"""Real slurmctld and slurmd accept what `configure` makes of differently shaped sites."""

import json
import re
from dataclasses import replace

import pytest
import yaml
from support import sites

from slurm_fraction.sandbox import host
from slurm_fraction.site.configure import installing

_SHAPED = ("NodeName", "PartitionName", "GresTypes", "AccountingStorageTRES")


def reshape(sandbox, shape):
    lines = sandbox.slurm_conf.read_text().splitlines(keepends=True)
    settings = "".join(line for line in lines if not line.startswith(_SHAPED))
    paths = yaml.safe_dump({"paths": yaml.safe_load(sandbox.fraction_yaml.read_text())["paths"]})
    paths += "mix_whole_gpus: true\n"
    ports = [sandbox.ports[node] for node in sandbox.options.node_names]
    if host.slurm_release() >= (24, 11):
        # Debian then keeps the NVML plugin in a package that needs the real driver.
        shape = replace(shape, gres=shape.gres.replace("AutoDetect=nvml", "AutoDetect=nvidia"))
    sites.write(sandbox.etc, replace(shape, fraction=shape.fraction + paths), settings, ports)
    if "shard" in shape.slurm:
        # No slurmctld is up yet to say that no job holds the site's own shards.
        installing.install(sandbox.etc / "fraction.yaml", sandbox.slurm_conf, apply=True, force=True)


#: Every other shape is left to the matrix, but none that needs a later Slurm.
SLOW = {name for name in list(sites.SHAPES)[1::2] if sites.SHAPES[name].release == (22, 5)}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in sites.SHAPES]
)
def test_slurm_accepts_the_site_and_runs_a_fraction(name, make_cluster):
    shape = sites.SHAPES[name]
    if host.slurm_release() < shape.release:
        pytest.skip("needs Slurm {}.{:02} or later".format(*shape.release))
    placement = "planner" if name == "planner" else "pools"
    c = make_cluster(nodes=3, gpus=4, placement=placement, edit=lambda sandbox: reshape(sandbox, shape))

    for node, expected in shape.expected.items():
        assert c.node_state(node) == "idle"
        shown = re.sub(r"\(.*?\)", "", c.out("sinfo", "--noheader", f"--nodes={node}", "--format=%G"))
        assert shard_items(shown) == shard_items(expected)
    for daemon in ("slurmctld", "slurmd-n1", "slurmd-n2", "slurmd-n3"):
        assert not re.findall(r"(?i)(?:error|fatal): .*(?:shard|lua|pars).*", c.log(daemon))

    size = "vram:20G" if name == "existing-gpu_mem" else "gpu_mem:20G"
    job = c.sbatch(f"--gres={size}", script="srun printenv SLURM_FRACTION_LIMIT_MIB")
    assert c.wait_ended(job) == "COMPLETED"
    assert c.output(job).split() == ["20480"]
    assert c.out("srun", "--gres=gpu:1", "--nodelist=n1", "printenv", "CUDA_VISIBLE_DEVICES")

    # What `status` offers starts, and it then shows the job on a GPU of that size and mode.
    c.cancel()
    for room in status(c)["largest"]:
        job = c.sbatch(*room["options"].split())
        c.wait_state(job, "RUNNING")
        (gpu,) = status(c, "-j", job)["gpus"]
        assert (gpu["mode"], gpu["total_mib"], gpu["free_mib"]) == (room["mode"], room["mib"], 0)
        c.cancel()

    assert sites.errors(c, "slurm-fraction", "check", "--slurm-conf", c.etc / "slurm.conf") == {}


def status(c, *options):
    return json.loads(c.out("slurm-fraction", "status", "--json", *options))


def shard_items(gres):
    return sorted(item for item in gres.split(",") if re.match(r"(gpu|shard):(.*:)?[1-9]\d*$", item))
