"""Reading --gres from a batch script, which slurmctld does for a script that came through a pipe."""

from __future__ import annotations

import random

import pytest

#: Returns each component's values as one text, and then how many thousand instructions the reading took.
READ = """
local use, unit, repeats = ...
local directives, script, steps = use("request/directives"), unit:rep(repeats), 0
debug.sethook(function() steps = steps + 1 end, "", 1000)
local components = directives.gres(script)
debug.sethook()
local lines = {}
for index, values in ipairs(components) do lines[index] = table.concat(values, "|") end
lines[#lines + 1] = steps
return lines
"""
MARK = "slurm-fraction(unread=gpu_mem:2G)"


def read(site, text, repeats=1):
    *components, steps = site.evaluate(READ, text, repeats)
    return components, steps


@pytest.mark.parametrize(
    ("header", "components"),
    [
        ("#SBATCH -n2 --gres gpu:2\n\n  # note\n#SBATCH\t--gres='a:1' --gres-flags=x", ["gpu:2|a:1"]),
        ('#SBATCH --comment="a --gres=b" # --gres=c\n##SBATCH --gres=d\n #SBATCH --gres=e', [""]),
        ("#SBATCH --comment=a\\ --gres=b --gres=gpu:2#two", ["gpu:2"]),
        ("#SBATCH --gres=gpu:1\nmodule load x\n#SBATCH --gres=gpu:2", ["gpu:1"]),
        ("#SBATCH --gres=a\n#SBATCH HetJob\n#SBATCH hetjob --gres=b", ["a", "", "b"]),
        ("#PBS -l naccelerators=2\n#SBATCH --gres=nvme:1", ["nvme:1|nvme:1,gpu:2"]),
    ],
)
def test_directives_are_read_as_sbatch_reads_them(site, header, components):
    assert read(site, f"#!/bin/sh\n{header}\n")[0] == components


def test_the_work_does_not_grow_with_a_script_past_its_bound(site):
    rng = random.Random(18)
    pieces = ["\n#SBATCH ", "\n#SBATCH hetjob", "\n#PBS ", "\n#", "--gres=", "--gres ", " ", "'", "\\", "a,"]
    for _ in range(10):
        unit = "\n#" + "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        small, large = (read(site, unit, size // len(unit))[1] for size in (1 << 17, 1 << 20))
        assert small == large < 2000, unit


def test_a_script_from_a_pipe_loses_no_gpu_silently(site):
    script = "#!/bin/sh\n#SBATCH --gres=gpu:h100:2\n"
    refusal = site.submit("gpu_mem:2G", script=script, comment=f"mine {MARK}").refusal()
    assert refusal.endswith("write --gres=gpu:h100:2,gpu_mem:2G")
    job = site.submit("gpu_mem:2G", script="#!/bin/sh\n", comment=f"mine {MARK}").accepted()
    assert job["comment"] == "mine"
    # slurmrestd reads no directives, and so leaves no mark.
    assert site.submit("gpu_mem:2G", script=script).accepted()
