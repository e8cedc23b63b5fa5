"""The archive of logs. It is renewed while the steps run, so a kit that is killed leaves a recent one."""

from __future__ import annotations

import contextlib
import io
import os
import tarfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from gpu_kit.programs import raw
from slurm_fraction.core.errors import FractionError
from slurm_fraction.sandbox.layout import Sandbox

_LOOK_SECONDS, _SAVE_SECONDS = 0.05, 5.0
#: Of a longer file, the beginning and the end are kept.
_LARGEST = 1 << 20
_PATTERNS = (
    "log/*",
    "sandbox-*/log/*",
    "sandbox-*/work/*.out",
    "sandbox-*/etc/*.conf",
    "sandbox-*/etc/*.yaml",
)


def _excerpt(descriptor: int) -> bytes:
    size, half = os.fstat(descriptor).st_size, _LARGEST // 2
    if size <= _LARGEST:
        return os.pread(descriptor, size, 0)
    gap = f"\n[{size - _LARGEST} bytes are left out]\n".encode()
    return os.pread(descriptor, half, 0) + gap + os.pread(descriptor, half, size - half)


def _open(path: Path) -> int:
    # Some of the directories are the jobs' users'.
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


class Logs:
    def __init__(self, work: Path, archive: Path) -> None:
        self._work, self._archive = work, archive
        #: By inode, the name in the archive and a descriptor. A log stays readable while it is open here.
        self._mps_logs: dict[int, tuple[str, int]] = {}
        #: Held while an archive is written.
        self.saving = threading.Lock()

    @contextlib.contextmanager
    def kept(self) -> Iterator[Logs]:
        done = threading.Event()

        def repeat(action: Callable[[], None], seconds: float) -> None:
            while not done.wait(seconds):
                try:
                    action()
                except OSError:
                    traceback.print_exc()

        for arguments in ((self._open_mps_logs, _LOOK_SECONDS), (self.save, _SAVE_SECONDS)):
            threading.Thread(target=repeat, args=arguments, daemon=True).start()
        try:
            yield self
        finally:
            done.set()
            self.save()

    def _mps_directories(self) -> Iterator[tuple[str, Path]]:
        for directory in self._work.glob("mps-*"):
            yield directory.name, directory
        for directory in self._work.glob("sandbox-*"):
            with contextlib.suppress(FractionError):
                yield directory.name, Sandbox.open(directory).run_dir("n1")

    def _open_mps_logs(self) -> None:
        """A daemon's directory is removed when the daemon stops, so its logs must be opened before then."""
        for label, top in self._mps_directories():
            for directory, _, names in os.walk(top):
                for path in (Path(directory, name) for name in names if name.endswith(".log")):
                    with contextlib.suppress(OSError):
                        if (inode := path.lstat().st_ino) not in self._mps_logs:
                            # A later daemon may have the same directory.
                            name = f"mps/{label}/{path.relative_to(top)}.{len(self._mps_logs)}"
                            self._mps_logs[inode] = name, _open(path)

    def _contents(self) -> Iterator[tuple[str, bytes]]:
        dmesg = raw(["dmesg"], timeout=2)
        yield "dmesg.txt", (dmesg["stdout"] + dmesg["stderr"]).encode()[-_LARGEST:]
        for path in sorted(path for pattern in _PATTERNS for path in self._work.glob(pattern)):
            with contextlib.suppress(OSError), open(_open(path), "rb") as file:
                yield str(path.relative_to(self._work)), _excerpt(file.fileno())
        for name, descriptor in list(self._mps_logs.values()):
            with contextlib.suppress(OSError):
                yield name, _excerpt(descriptor)

    def save(self) -> None:
        with self.saving:
            draft = self._archive.with_suffix(".new")
            with tarfile.open(draft, "w:gz", compresslevel=3) as archive:
                for name, content in self._contents():
                    member = tarfile.TarInfo(name)
                    member.size, member.mtime = len(content), int(time.time())
                    archive.addfile(member, io.BytesIO(content))
            draft.replace(self._archive)
