"""Files to write or delete: showing them as a diff, and applying all of them or none."""

from __future__ import annotations

import contextlib
import difflib
import fcntl
import os
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.conf import syntax
from slurm_fraction.slurm.conf.files import SlurmConf, read_text

BACKUP_DIR = "fraction-backup"


@dataclass(frozen=True)
class Change:
    """A file's text as it is now, and as it is to be."""

    path: Path
    #: The text is None where the file does not exist, or is to be deleted.
    old: str | None
    new: str | None
    #: The permissions of a file of ours. This is None for a file of the site's, which keeps its mode and
    #: owner.
    mode: int | None = None

    @classmethod
    def to(cls, path: Path, new: str | None, mode: int | None = None) -> Change:
        """The change from whatever the file holds now to `new`."""
        return cls(path, _text_of(path), new, mode)

    @property
    def is_ours(self) -> bool:
        """Whether the whole file is ours, rather than a file of the site's that we edit."""
        return self.mode is not None

    @property
    def needed(self) -> bool:
        if self.old != self.new:
            return True
        return self.new is not None and self.is_ours and _mode_of(self.path) != self.mode

    @property
    def action(self) -> str:
        return "create" if self.old is None else "delete" if self.new is None else "change"

    def diff(self) -> str:
        old, new = (syntax.lines(text or "") for text in (self.old, self.new))
        names = (os.devnull if text is None else str(self.path) for text in (self.old, self.new))
        lines = difflib.unified_diff(old, new, *names)  # type: ignore[arg-type]
        return "".join(
            line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
        )


def write_copies(changes: Sequence[Change], conf_dir: Path, output: Path) -> None:
    """Write the new files under `output` as they would lie under `conf_dir`, with diffs of the site's own."""
    live = {change.path.resolve() for change in changes}
    for change in changes:
        copy = output / place_in_copy(change.path, conf_dir)
        if copy.resolve() in live:
            raise FractionError(f"--output {output} would overwrite the live {copy}; name another directory")
    for change in changes:
        copy = output / place_in_copy(change.path, conf_dir)
        _write(copy, change.new, change.mode or _mode_of(change.path))
        if not change.is_ours:
            diff = change.diff() if change.needed or change.path.name in ("slurm.conf", "gres.conf") else None
            _write(copy.with_name(f"{copy.name}.diff"), diff, _mode_of(change.path))


def apply(changes: Sequence[Change], conf_dir: Path) -> Path | None:
    """Make the changes in order, and undo them all if one fails.

    Returns the directory of the backup, or None if no existing file was changed.
    """
    needed = [change for change in changes if change.needed]
    saved = [change for change in needed if change.old is not None]
    backup = None
    done: list[tuple[Change, int | None]] = []
    try:
        if saved:
            _make_directory(conf_dir / BACKUP_DIR)
            stamp = time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime())
            backup = Path(tempfile.mkdtemp(prefix=stamp, dir=conf_dir / BACKUP_DIR))
            for change in saved:
                _write(backup / place_in_copy(change.path, conf_dir), change.old, _mode_of(change.path))
        for change in needed:
            if _text_of(change.path) != change.old:
                raise FractionError(f"{change.path} changed while configure ran; run it again")
            done.append((change, _mode_of(change.path)))
            _write(change.path, change.new, change.mode)
    except BaseException as error:
        stuck = [str(change.path) for change, mode in reversed(done) if not _restore(change, mode)]
        if not isinstance(error, OSError):
            raise
        result = f"restore {', '.join(stuck)} from {backup}" if stuck else "nothing was changed"
        target = done[-1][0].path if done else conf_dir / BACKUP_DIR
        raise FractionError(f"cannot write {target}: {error.strerror}; {result}") from None
    return backup


def _restore(change: Change, mode: int | None) -> bool:
    """Undo one change, and return whether that worked."""
    try:
        if _text_of(change.path) != change.old:
            # `_write` keeps a file's owner only if it is given no mode.
            _write(change.path, change.old, mode if change.is_ours else None)
    except (OSError, FractionError):
        return False
    return True


def place_in_copy(path: Path, conf_dir: Path) -> Path:
    """Where a file goes in a backup or in `--output`. One from outside `conf_dir` goes under elsewhere/."""
    if path.is_relative_to(conf_dir) and ".." not in path.parts:
        return path.relative_to(conf_dir)
    return Path("elsewhere", *path.resolve().parts[1:])


def _text_of(path: Path) -> str | None:
    return read_text(path) if path.exists() else None


def _mode_of(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o644


def _make_directory(path: Path) -> None:
    """Make a directory that all can read whatever root's umask is, since every user's `sbatch` reads it."""
    if not path.is_dir():
        _make_directory(path.parent)
        path.mkdir()
        path.chmod(0o755)


def _write(path: Path, text: str | None, mode: int | None) -> None:
    """Replace a file in one step, through any symbolic link, so that no reader sees half of it."""
    if text is None:
        path.unlink(missing_ok=True)
        return
    path = path.resolve()
    _make_directory(path.parent)

    def finish(descriptor: int) -> None:
        if mode is None and path.exists():
            _copy_access(path, descriptor)
        os.fchmod(descriptor, _mode_of(path) if mode is None else mode)
        os.fsync(descriptor)

    text_file.replace(path, text, finish)


def _copy_access(source: Path, descriptor: int) -> None:
    """Give the new file the old one's owner, and its ACLs and security label if it has any."""
    with contextlib.suppress(PermissionError):
        os.fchown(descriptor, source.stat().st_uid, source.stat().st_gid)
    with contextlib.suppress(OSError):
        for name in os.listxattr(source):
            os.setxattr(descriptor, name, os.getxattr(source, name))


@contextlib.contextmanager
def locked(slurm_conf: Path) -> Iterator[None]:
    """Keep a second `configure` from changing the same files at the same time."""
    descriptor = os.open(slurm_conf.absolute().parent, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FractionError(f"another configure is changing {slurm_conf}; wait for it") from None
        except OSError:
            pass  # NFS cannot lock a directory. A file that changes meanwhile is still noticed.
        yield
    finally:
        os.close(descriptor)


def conf_changes(conf: SlurmConf, texts: Mapping[Path, str]) -> list[Change]:
    """A change for each file that `conf` has read, needed or not, with slurm.conf last."""
    return [
        Change.to(file.statements[0].path if file.statements else real, texts[real])
        for real, file in reversed(conf.files.items())
    ]
