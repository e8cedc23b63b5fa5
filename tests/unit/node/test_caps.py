"""What may lower a GPU to the watched level, and what may not."""

from types import SimpleNamespace

import pytest
from support.agent_parts import part

from slurm_fraction.node.limit.caps import Caps
from slurm_fraction.nvidia.nvml import NvmlError


def obstacle(error):
    def offers_limits():
        raise error

    caps = part(Caps)
    return caps.obstacle(SimpleNamespace(uuid="GPU-1", offers_limits=offers_limits))


def test_a_driver_that_says_no_lowers_the_level():
    assert obstacle(NvmlError("no permission", 4)) == "no permission"


def test_a_driver_that_says_nothing_does_not():
    with pytest.raises(NvmlError, match="no answer"):
        obstacle(NvmlError("no answer"))
