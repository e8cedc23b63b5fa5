"""A history of sizes that is huge, damaged, unwritable, or was written by version 0.1.0."""

import re
import shutil
from pathlib import Path

import pytest
from support.learning import BATCH, key_of
from support.lua import OWNER, gpus, node

RELEASED = Path(__file__).parents[2] / f"data/68be78a/fraction_sizes.{OWNER}"
RELEASED_SIZES = {
    "train": "31.25G: your recent runs of this name used up to 30000M",
    "large": "77.5G: your last run of this name ran out of memory in 40G, and no more can be had here",
    "flaky": "38.75G: your last run of this name failed, so it may need more than the 3000M seen",
    "cancelled": "38.75G: no run of this name has yet finished with a known peak",
    "": "3G: your recent runs of this name used up to 2000M",
    "模型 1": "8G: your recent runs of this name used up to 7000M",
}


@pytest.fixture
def site(make_site):
    return make_site([node("n1", gpus(2))])


@pytest.fixture
def path(site):
    return site.directory / f"fraction_sizes.d/{OWNER}"


def report(*peaks, name="train", uid=OWNER, first_id=1000):
    """Each run is submitted when the one with the id before has ended."""
    start = f"sf1_ended_{uid}_{key_of(name)}"
    return " ".join(f"{start}_{n}_{n}:{mib}:done:79360:3600:{n + 1}" for n, mib in enumerate(peaks, first_id))


def learn(site, *reports):
    return site.submit(uid=0, comment=" ".join(reports))


def offer(site, name="train", uid=OWNER, after=()):
    outcome = site.submit("gpu_mem:auto", after=after, name=name, **{**BATCH, "user_id": uid})
    assert outcome.code == 0
    return outcome.message.partition("gpu_mem:auto is ")[2].partition("; if it fails")[0]


def gib(text):
    return float(re.match(r"[\d.]+(?=G)", text)[0])


@pytest.mark.parametrize("is_moved", [True, False], ids=["moved by configure", "left in place"])
def test_a_released_history_opens_whole(site, path, is_moved):
    public = site.directory / RELEASED.name
    shutil.copy(RELEASED, path if is_moved else public)
    assert {name: offer(site, name) for name in RELEASED_SIZES} == RELEASED_SIZES
    learn(site, report(5000, name="new")).refusal()
    assert set(RELEASED.read_text().splitlines()) < set(path.read_text().splitlines())
    assert not public.exists()
    learn(site, report(*[1000] * 3)).refusal()
    assert offer(site).endswith("30000M")
    learn(site, report(1000, first_id=2000)).refusal()
    assert offer(site).endswith("1000M")


def test_no_history_is_written_where_other_users_could_read_it(site, path):
    path.parent.rmdir()
    assert "slurm-fraction check" in learn(site, report(10000)).log
    assert not list(site.directory.glob("fraction_sizes*"))


def test_a_cut_at_any_byte_shrinks_no_size(site, path):
    learn(site, report(30000, 2000), report(4000, name="other", first_id=1))
    # Another name's run rewrites the file first.
    later = [{"comment": report(100, name="third")}, {"comment": report(*[100] * 14, first_id=2000)}]
    whole, before, afterwards = path.read_bytes(), gib(offer(site)), gib(offer(site, after=later))
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        assert gib(offer(site)) >= before, length
        assert gib(offer(site, after=later)) >= afterwards, length


@pytest.mark.parametrize("end", [b" 60000 d", b"done\n", b":60000:do", b":3600:10"])
def test_a_peak_that_survives_a_cut_counts_above_the_default_size(site, path, end):
    learn(site, report(60000))
    later = [{"comment": report(100, first_id=2000)}]
    whole, undamaged = path.read_bytes(), gib(offer(site, after=later))
    path.write_bytes(b"".join(whole.partition(end)[:2]))
    assert gib(offer(site, after=later)) >= undamaged > 60


def test_a_name_outgrows_the_damage(site, path):
    path.write_text("")
    learn(site, report(*[2000] * 15))
    assert offer(site).startswith("38.75G: a part of your history cannot be read")
    learn(site, report(2000, first_id=2000))
    assert offer(site) == "2.75G: your recent runs of this name used up to 2000M"


def test_a_history_outgrows_the_damage(site, path):
    path.write_text("")
    learn(site, *(report(2000, name=f"sweep-{number}") for number in range(100)))
    assert "no earlier run" in offer(site)


def test_the_largest_history_is_read_whole(site, path):
    for number in range(100):
        learn(site, report(*[9_999_999_999] * 16, name=f"sweep-{number}" * 3, first_id=4_000_000_000))
    whole = path.read_text().splitlines()
    assert "used up to" in offer(site, "sweep-0" * 3)
    learn(site, report(9_999_999_999, name="sweep-0" * 3, first_id=4_000_000_015))
    assert sorted(path.read_text().splitlines()) == sorted(whole)


def test_a_huge_file_is_cut_back_to_its_history(site, path):
    shutil.copy(RELEASED, path)
    with path.open("r+b") as file:
        file.truncate(200 * 2**20)
    learn(site, report(5000, name="new")).refusal()
    assert {name: offer(site, name) for name in RELEASED_SIZES} == RELEASED_SIZES
    assert path.stat().st_size < 1000


def test_an_unwritable_file_costs_no_run_of_anyone(site, path):
    learn(site, report(2000, first_id=1))
    obstacle = path.with_name(path.name + ".new")
    (obstacle / "in the way").mkdir(parents=True)
    runs = {"comment": " ".join(report(30000, uid=uid) for uid in (OWNER - 1, OWNER, OWNER + 1))}
    assert offer(site, after=[runs]).endswith("30000M")
    assert [offer(site, uid=uid).endswith("30000M") for uid in (OWNER - 1, OWNER + 1)] == [True, True]
    offer(site, after=[runs, {"command": f"rm -r '{obstacle}'"}, {"comment": report(100, name="other")}])
    assert offer(site).endswith("30000M")


def test_a_file_that_cannot_be_read_is_not_replaced(site, path):
    path.symlink_to(path.name)
    assert "cannot write" in learn(site, report(2000)).log
    assert path.is_symlink()
    assert offer(site, after=[{"comment": report(2000)}]).startswith("38.75G: a part of your history")


def test_a_malformed_report_costs_no_other_run(site):
    assert "is no run's end" in learn(site, "sf1_ended_1_1_odd_1_", report(30000)).refusal()
    assert offer(site).endswith("30000M")
