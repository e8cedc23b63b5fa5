import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support.parts import part, run

from slurm_fraction.core.request import Mode, Request
from slurm_fraction.node.state.spool import Spool


def test_parts_outlive_the_process(tmp_path):
    parts = [part(request=Request(Mode.SM, 4096, 25), sm_pct=None), part(run(start_time=2000))]
    parts.insert(1, part(replace(run(), restart_count=1, submit_time=1000)))
    for each in parts:
        Spool(tmp_path).add(each)
    assert Spool(tmp_path).parts() == parts


def test_the_first_part_of_a_run_stays(tmp_path):
    Spool(tmp_path).add(part(peak_mib=1))
    Spool(tmp_path).add(part(peak_mib=None))
    assert Spool(tmp_path).parts() == [part(peak_mib=1)]


def test_depth_counts_what_sacct_does_not_show(tmp_path):
    spool = Spool(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(spool.add, [part(run(1 + n % 5)) for n in range(20)]))
    spool.mark(part(run(2)), delivered=True)
    spool.remove(part(run(1)))
    assert (spool.depth(), Spool(tmp_path).depth()) == (3, 4)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: "\0" * len(text),
        lambda text: "[" * 100_000,
        lambda text: text.replace('"version": 1', '"version": "one"'),
        lambda text: text.replace("7680", '"7680"'),
        lambda text: text.replace('"hard"', '"so;ft"'),
        lambda text: text.replace('"address": "1"', '"address": "x"'),
    ],
)
def test_a_damaged_file_is_set_aside_and_costs_only_itself(tmp_path, damage):
    for job in (1, 2):
        Spool(tmp_path).add(part(run(job)))
    path = next(tmp_path.glob("spool/1-*"))
    path.write_text(damage(path.read_text()))
    assert Spool(tmp_path).parts() == [part(run(2))]
    assert path.with_suffix(".unreadable").exists()


def test_a_part_that_cannot_be_stored_is_still_published_and_is_stored_by_the_next_try(tmp_path):
    spool = Spool(tmp_path)
    shutil.rmtree(tmp_path / "spool")
    with pytest.raises(FileNotFoundError):
        spool.add(part())
    assert spool.parts() == [part()]
    (tmp_path / "spool").mkdir()
    spool.add(part())
    assert Spool(tmp_path).parts() == [part()]
