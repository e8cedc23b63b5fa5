"""Sites as their admins wrote them, each with what `configure` must make of it.

Every site has the nodes n1 to n3. In the texts, @ETC@ is slurm.conf's directory, @DEV@ holds the device
files, and @N1@ to @N3@ and @PORTS@ stand for the addresses of one node and of all three.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

MODELS = "models: {h100: {memory: 80G}, a100: {memory: 40G}}\ndriver: 615\n"
#: The shards of 256 MiB that those models offer.
H100, A100 = 310, 155

SIZE = "CPUs=8 RealMemory=8000"
ALL = f"NodeName=n[1-3] @PORTS@ {SIZE}"
PARTITION = "PartitionName=gpu Nodes=ALL Default=YES\n"
SCRIPT = "#!/bin/sh\nexit 0\n"


@dataclass(frozen=True)
class Shape:
    slurm: str
    gres: str
    #: Each node's `Gres=` afterwards.
    expected: dict
    fraction: str = MODELS
    files: dict = field(default_factory=dict)
    release: tuple = (22, 5)
    newline: str = "\n"


def _each(gres):
    return dict.fromkeys(("n1", "n2", "n3"), gres)


def _detected(*names):
    """Slurm's own stand-in for what AutoDetect finds."""
    lines = (
        f"{name}|8|0-7|(null)|@DEV@/nvidia{i}|(null)|nvidia_gpu_env\n" for i, name in enumerate(names, 1)
    )
    return {"fake_gpus.conf": "".join(lines)}


TWO_H100 = f"gpu:h100:2,shard:h100:{2 * H100}"
PLAIN = Shape(
    f"GresTypes=gpu\n{ALL} Gres=gpu:h100:2\n{PARTITION}",
    "Name=gpu Type=h100 File=@DEV@/nvidia[1-2]\n",
    _each(TWO_H100),
)

SHAPES = {
    "plain": PLAIN,
    "includes-defaults-crlf": Shape(
        "grestypes = gpu   # any case\ninclude nodes.conf\nINCLUDE @ETC@/conf.d/%c.conf\n",
        "# all nodes\r\nname=gpu\ttype=h100 \\\n  FILE=@DEV@/nvidia[1-2] COREs=0-7\n",
        {**_each(TWO_H100), "n3": ""},
        files={
            "nodes.conf": (
                f"nodename=n3 @N3@ {SIZE}\nNODENAME=default {SIZE} \\ # continued\n\tgres=gpu:h100:2\n"
                "NodeName=n1 @N1@ Feature=fast # café\nNodeName=n2 \\\n  @N2@\n"
            ),
            "conf.d/sandbox.conf": "NodeSet=quick Feature=fast\n"
            "partitionname=gpu nodes=quick,n[2-3] default=yes\n",
        },
        newline="\r\n",
    ),
    "untyped": Shape(
        f"GresTypes=gpu\n{ALL} Gres=gpu:2\n{PARTITION}",
        "NodeName=n[1-3] Name=gpu File=@DEV@/nvidia[1,3]\n",
        {**_each(f"gpu:2,shard:{2 * H100}"), "n2": f"gpu:2,shard:{2 * A100}", "n3": "gpu:2"},
        MODELS + "nodes: [{names: 'n[1-2]', model: h100}, {names: n2, model: a100},\n"
        "  {names: n3, share: false}]\n",
    ),
    "autodetect": Shape(
        PLAIN.slurm,
        "AutoDetect=nvml\n",
        _each(TWO_H100),
        files=_detected("nvidia_h100_80gb_hbm3", "nvidia_h100_80gb_hbm3"),
    ),
    "mixed-models": Shape(
        f"GresTypes=gpu,bandwidth\n{ALL} Gres=gpu:a100:1,bandwidth:lustre:no_consume:4G,gpu:h100:2\n"
        + PARTITION,
        "Name=gpu Type=h100 File=@DEV@/nvidia1\nName=gpu Type=a100 File=@DEV@/nvidia2\n"
        "Name=gpu Type=h100 File=@DEV@/nvidia3\nName=bandwidth Type=lustre Count=4G Flags=CountOnly\n",
        _each(
            f"gpu:a100:1,bandwidth:lustre:no_consume:4G,gpu:h100:2,shard:a100:{A100},shard:h100:{2 * H100}"
        ),
    ),
    "mig": Shape(
        f"GresTypes=gpu\nNodeName=n1 @N1@ {SIZE} Gres=gpu:a100_3g.20gb:1,gpu:h100:1\n"
        f"NodeName=n2 @N2@ {SIZE} Gres=gpu:1g.10gb:2\nNodeName=n3 @N3@ {SIZE} Gres=gpu:h100:1\n{PARTITION}",
        "NodeName=n1 Name=gpu Type=a100_3g.20gb MultipleFiles=@DEV@/nvidia1,@DEV@/nvidia-cap21\n"
        "NodeName=n[1,3] Name=gpu Type=h100 File=@DEV@/nvidia2\n"
        "NodeName=n2 Name=gpu Type=1g.10gb Count=2 File=@DEV@/nvidia3,@DEV@/nvidia4\n",
        {
            "n1": "gpu:a100_3g.20gb:1,gpu:h100:1",
            "n2": "gpu:1g.10gb:2",
            "n3": f"gpu:h100:1,shard:h100:{H100}",
        },
    ),
    "existing-shards": Shape(
        f"GresTypes=gpu,shard\n{ALL} Gres=gpu:2,shard:16\n{PARTITION}",
        "Name=gpu File=@DEV@/nvidia[1-2]\nName=shard Count=16\n",
        {**_each(f"gpu:2,shard:{2 * H100}"), "n3": "gpu:2"},
        "models: {h100: {memory: 80G}}\nnodes: [{names: n3, share: false}]\n",
    ),
    "existing-gpu_mem": Shape(
        f"GresTypes=gpu,gpu_mem\n{ALL} Gres=gpu:h100:2,gpu_mem:160000\n{PARTITION}",
        PLAIN.gres + "Name=gpu_mem Count=160000 Flags=CountOnly\n",
        _each(f"gpu:h100:2,gpu_mem:160000,shard:h100:{2 * H100}"),
    ),
    "two-modes-billed": Shape(
        f"GresTypes=gpu\n{ALL} Gres=gpu:h100:3\nAccountingStorageTRES=gres/gpu,gres/gpu:h100\n"
        'PartitionName=DEFAULT TRESBillingWeights="CPU=1.0,GRES/gpu=100,GRES/gpu:h100=31"\n' + PARTITION,
        "NodeName=n[1-3] Name=gpu Type=h100 Count=3 File=@DEV@/nvidia[1-3]\n",
        {
            "n1": f"gpu:h100:2,gpu:h100_sm:1,shard:h100:{2 * H100},shard:h100_sm:{H100}",
            "n2": f"gpu:h100:3,shard:h100:{3 * H100}",
            "n3": f"gpu:h100_sm:3,shard:h100_sm:{3 * H100}",
        },
        MODELS + "several_gpus: true\nnodes: [{names: n1, sm_gpus: [1]}, {names: n3, sm_gpus: all}]\n",
    ),
    "configless-with-hooks": Shape(
        PLAIN.slurm + "SlurmctldParameters=enable_configless\nJobSubmitPlugins=lua\n"
        "Prolog=@ETC@/prolog.d/*\nEpilog=@ETC@/epilog\nPrologFlags=Alloc,Serial\n",
        PLAIN.gres,
        _each(TWO_H100),
        files={
            "prolog.d/10-a": SCRIPT,
            "prolog.d/20-b": SCRIPT,
            "epilog": SCRIPT,
            "job_submit.lua": "function slurm_job_submit() return 0 end\n"
            "function slurm_job_modify() return 0 end",
        },
    ),
    "planner": Shape(
        PLAIN.slurm,
        PLAIN.gres,
        _each(f"gpu:h100_g0:1,gpu:h100_g1:1,shard:h100_g0:{H100},shard:h100_g1:{H100}"),
        MODELS + "placement: planner\n",
        release=(24, 11),
    ),
}

#: Settings for a site whose files are read but never run.
OFFLINE = """\
ClusterName=sandbox
SlurmctldHost=localhost
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1024
TaskPlugin=task/cgroup
AccountingStorageType=accounting_storage/slurmdbd
"""


def write(etc: Path, shape: Shape, settings: str = OFFLINE, ports=(1, 2, 3)) -> Path:
    """Write a site into `etc`, after the lines in `settings`, and return its slurm.conf."""
    devices = etc.parent / "dev"
    devices.mkdir(parents=True, exist_ok=True)
    for name in ("nvidia1", "nvidia2", "nvidia3", "nvidia4", "nvidia-cap21"):
        if not (devices / name).exists():
            (devices / name).symlink_to("/dev/null")
    words = {f"@N{i}@": f"NodeHostname=localhost NodeAddr=127.0.0.1 Port={p}" for i, p in enumerate(ports, 1)}
    words["@PORTS@"] = (
        f"NodeHostname={','.join(['localhost'] * 3)} NodeAddr={','.join(['127.0.0.1'] * 3)} "
        f"Port={','.join(map(str, ports))}"
    )
    words.update({"@ETC@": str(etc), "@DEV@": str(devices)})
    files = {"slurm.conf": settings + shape.slurm, "gres.conf": shape.gres, "fraction.yaml": shape.fraction}
    if settings.startswith(OFFLINE):
        files["cgroup.conf"] = "ConstrainDevices=yes\n"
    for name, text in {**files, **shape.files}.items():
        for word, meaning in words.items():
            text = text.replace(word, meaning)
        (etc / name).parent.mkdir(parents=True, exist_ok=True)
        (etc / name).write_bytes(text.replace("\r\n", "\n").replace("\n", shape.newline).encode())
        (etc / name).chmod(0o755 if text.startswith("#!") else 0o644)
    return etc / "slurm.conf"


def contents(directory: Path) -> dict:
    """Each file's mode and bytes, less the backups."""
    return {
        str(path.relative_to(directory)): (path.stat().st_mode, path.read_bytes())
        for path in sorted(directory.rglob("*"))
        if path.is_file() and "fraction-backup" not in path.parts
    }


def errors(c, *argv, user=None):
    """Run a `check` command in a sandbox, and return its errors by code.

    Who may write the checkout and its Python is the developer's business, so those findings are left out.
    """
    done = c.run(*argv, "--json", user=user or c.admin, check=False)
    found = [finding for finding in json.loads(done.stdout)["findings"] if finding["severity"] == "error"]
    assert done.returncode == bool(found)
    return {f["code"]: f for f in found if f["code"] != "writable" or f["where"].startswith(str(c.etc))}
