from __future__ import annotations

import itertools
import shutil

import pytest
from support.lua import INTERPRETERS, SM, Host, Site, gpus, node

# The versions between the oldest and the newest are left to the matrix.
OLDEST, *BETWEEN, NEWEST = INTERPRETERS
VERSIONS = [OLDEST, *(pytest.param(name, marks=pytest.mark.slow) for name in BETWEEN), NEWEST]


@pytest.fixture(scope="module", params=VERSIONS)
def make_site(request, tmp_path_factory):
    """A factory of sites. Each test that uses it runs under every Lua version."""
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not installed")
    parent, serial = tmp_path_factory.mktemp(request.param), itertools.count()
    host = Host(request.param)
    yield lambda nodes, **how: Site(parent / str(next(serial)), host, nodes, **how)
    host.close()


@pytest.fixture(scope="module")
def site(make_site):
    """Whole-node pools: n1 and n2 take turns, and n3 runs mode:sm."""
    nodes = [node("n1", gpus(2)), node("n2", gpus(2)), node("n3", gpus(2, mode=SM))]
    profiles = {"small": "gpu_mem:10G,mode:sm", "gentle": "mode:sm,gpu_sm:10", "broken": "gpu_mem:10"}
    return make_site(nodes, profiles=profiles, max_gpu_sm=90)


@pytest.fixture(scope="module")
def split_site(make_site):
    """Both modes on s1 and s2, whose third h100 has a type of its own, beside a100s and MIG devices."""
    split = gpus(2) + gpus(1, mode=SM, gres_type="h100_sm")
    nodes = [node("s1", split), node("s2", split), node("a1", gpus(2, "a100"))]
    return make_site([*nodes, node("m1", gpus(7, "1g.10gb", mode=None))], release=(24, 11))
