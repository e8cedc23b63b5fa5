"""Reading a run's CUDA_LOG_FILE, which its owner can fill with anything."""

import fcntl
import os
import time

import pytest

from slurm_fraction.node.state.refusals import MOST_BYTES, Refusals, create_log


def line(call="cuMemAlloc_v2", error="2 (CUDA_ERROR_OUT_OF_MEMORY)"):
    return f"[05:30:09.162][140233][CUDA][E] Returning {error} from {call}\n".encode()


HARMLESS = line("cuInit", "100 (CUDA_ERROR_NO_DEVICE)")


@pytest.fixture
def log(tmp_path):
    create_log(tmp_path / "log")
    return tmp_path / "log"


def count(log, *pieces):
    """After a look at each piece."""
    refusals = Refusals(are_logged=True)
    for piece in pieces:
        with log.open("ab") as file:
            file.write(piece)
        refusals.read(log, time.time())
        assert log.stat().st_size <= MOST_BYTES
    return refusals.count


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([b""], 0),
        ([HARMLESS * 100], 0),
        ([line(), b"", HARMLESS, line("cuDevicePrimaryCtxRetain")], 2),
        ([line("cuMemHostAlloc") + line("cuMemAllocHost_v2") + line("cuMemHostRegister_v2")], 0),
        ([line()[:50], line()[50:]], 1),
        ([b"\xff\0\xfe" + line()], 1),
        ([b"CUDA out of memory\n"], 0),
        ([b"A task has its own CUDA_LOG_FILE\n"], None),
        ([b"A task has its own CUDA_LOG_FILE\n" + line()], 1),
        # Emptying a log loses nothing, but a flood is not read whole.
        ([HARMLESS * 9000] * 5, 0),
        ([line() + HARMLESS * 9000] * 5, 5),
        ([line() + HARMLESS * 90_000], None),
        ([HARMLESS * 90_000 + line()], 1),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_a_log_shows(log, pieces, expected):
    assert count(log, *pieces) == expected


def test_a_log_that_was_never_tried_shows_nothing():
    assert Refusals().count is None


@pytest.mark.parametrize("harm", [os.unlink, lambda log: os.truncate(log, 0)])
def test_a_log_that_lost_lines_does_not_show_that_there_were_no_refusals(log, harm):
    refusals = Refusals(are_logged=True)
    harm(log)
    refusals.read(log, time.time())
    assert refusals.count is None


def test_an_owners_lock_keeps_nothing_from_being_emptied(log):
    with log.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert count(log, HARMLESS * 20_000) is None


def test_only_the_end_of_a_huge_log_is_read(log):
    os.truncate(log, 1 << 40)
    assert count(log, line()) == 1
