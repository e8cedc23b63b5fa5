"""What may lower a GPU to the watched level, and what may not."""

from types import SimpleNamespace

import pytest

from slurm_fraction.node.caps import Caps
from slurm_fraction.nvidia.nvml import NvmlError


def obstacle(tmp_path, error):
    def offers_limits():
        raise error

    caps = Caps(tmp_path, None, None, SimpleNamespace(scope=lambda: tmp_path), None)
    return caps.obstacle(SimpleNamespace(uuid="GPU-1", offers_limits=offers_limits))


def test_a_driver_that_says_no_lowers_the_level(tmp_path):
    assert obstacle(tmp_path, NvmlError("no permission", 4)) == "no permission"


def test_a_driver_that_says_nothing_does_not(tmp_path):
    with pytest.raises(NvmlError, match="no answer"):
        obstacle(tmp_path, NvmlError("no answer"))
