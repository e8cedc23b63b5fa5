"""`configure` keeps the histories of sizes from other users, and `check` finds where they are not."""

import os
import pwd
import shutil
import subprocess
from pathlib import Path

import pytest

from slurm_fraction.site.check import size_history, suite

RELEASED = Path(__file__).parents[2] / "data/68be78a/fraction_sizes.424242"
pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="acts as SlurmUser and as another user")


@pytest.fixture
def state(public_tmp):
    """A StateSaveLocation as slurmctld makes it, with what version 0.1.0 left there."""
    state = public_tmp / "state"
    state.mkdir()
    state.chmod(0o755)
    (state / "clustername").write_text("test")
    for name in (RELEASED.name, RELEASED.name + ".new"):
        shutil.copy(RELEASED, state / name).chmod(0o644)
    for path in (state, *state.iterdir()):
        shutil.chown(path, "daemon")
    return state


@pytest.fixture
def site(make_site, state):
    return make_site(more=f"SlurmUser=daemon\nStateSaveLocation={state}\n")


def problems(site):
    subject = suite._subject(site.slurm_conf, None, (25, 11, 3), files_only=False)
    return [finding.problem for finding in size_history.check(subject)]


def seen_by(user, state):
    argv = ["find", state, "-type", "f", "!", "-name", "clustername", "-printf", "%P\n"]
    nobody = pwd.getpwnam("nobody").pw_gid
    done = subprocess.run(argv, user=user, group=nobody, extra_groups=[], cwd="/", capture_output=True)
    return sorted(done.stdout.decode().split())


def test_released_files_are_moved_whole_and_out_of_sight(site, state):
    site.configure()
    assert seen_by("nobody", state) == [RELEASED.name, RELEASED.name + ".new"]
    site.apply()
    assert seen_by("nobody", state) == []
    assert seen_by("daemon", state) == ["fraction_sizes.d/424242"]
    assert (state / "fraction_sizes.d/424242").read_bytes() == RELEASED.read_bytes()
    assert problems(site) == []


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (lambda private: private.chmod(0o755), "needs the mode 0700"),
        (shutil.rmtree, "is missing"),
        (lambda private: private.with_suffix(".7").touch(), "other users can read"),
    ],
)
def test_check_finds_what_configure_then_mends(site, state, plant, words):
    site.apply()
    plant(state / "fraction_sizes.d")
    (problem,) = problems(site)
    assert words in problem
    assert problems(site.apply()) == []


def test_a_public_file_does_not_replace_the_private_one(site, state):
    site.apply()
    (state / RELEASED.name).write_text("version 1\n")
    site.apply()
    assert seen_by("nobody", state) == []
    assert (state / "fraction_sizes.d/424242").read_bytes() == RELEASED.read_bytes()


def test_a_directory_of_another_user_is_reported(site, state):
    (state / "fraction_sizes.d").mkdir(0o700)
    assert any("SlurmUser cannot set up" in note for note in site.configure("--apply")["notes"])
    assert "does not belong to SlurmUser" in problems(site)[-1]
