"""The program of the kit's jobs: `workload.py torch|jax|cupy|probe TASK [ARGUMENT...]`.

It runs under the host's own Python and knows nothing of fractions. Only `probe` needs slurm_fraction.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

BEGAN = time.monotonic()
MIB = 1 << 20
Step = Callable[[], object]


def say(**facts: object) -> None:
    print(f"workload: {json.dumps(facts)}", flush=True)


class Arrays:
    """What the tasks need of a framework with NumPy's interface."""

    #: Sizes in MiB with which to fill a limit, one after another.
    blocks: tuple[int, ...] = (256, 16)

    def __init__(self, name: str) -> None:
        self.module: Any = importlib.import_module(name)
        self.held: list[object] = []

    def ones(self, *shape: int) -> Any:
        return self.module.ones(shape, dtype="float32")

    def take(self, mib: int) -> None:
        self.held.append(self.ones(mib * MIB // 4))

    def is_out_of_memory(self, error: Exception) -> bool:
        # CuPy's OutOfMemoryError is one too.
        return isinstance(error, MemoryError)

    def own_limit_mib(self) -> int:
        """A limit that the framework keeps to by itself, or 0."""
        return 0

    def release(self) -> None:
        self.held.clear()

    def works(self) -> bool:
        square = self.ones(512, 512)
        return bool(float((square @ square).max()) == 512)


class Cupy(Arrays):
    def own_limit_mib(self) -> int:
        return int(self.module.get_default_memory_pool().get_limit()) // MIB


class Jax(Arrays):
    platform = "gpu"
    # It waits 10 s before it gives up on an allocation.
    blocks = (256,)

    def ones(self, *shape: int) -> Any:
        # Without the question it would fall back on the CPU in silence.
        self.module.devices(self.platform)
        return self.module.numpy.ones(shape, dtype="float32").block_until_ready()

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)


class Torch(Arrays):
    device = "cuda"
    #: The side of the matrices in `matmul`, and how many steps are queued before each wait for the GPU.
    side, batch = 8192, 10

    def ones(self, *shape: int) -> Any:
        return self.module.ones(shape, device=self.device)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, self.module.cuda.OutOfMemoryError)

    def synchronize(self) -> None:
        getattr(self.module, self.device).synchronize()

    def matmul(self) -> Step:
        left, right = self.module.randn(
            2, self.side, self.side, device=self.device, dtype=self.module.float16
        )
        return lambda: left @ right

    def train(self) -> Step:
        """A small convolutional network, which leaves most of a large GPU idle."""
        torch, nn = self.module, self.module.nn
        layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU(), nn.Flatten()]
        model = nn.Sequential(*layers, nn.Linear(64 * 14 * 14, 10)).to(self.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        images = torch.randn(64, 3, 32, 32, device=self.device)
        labels = torch.randint(10, (64,), device=self.device)

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

        return step


class Probe(Arrays):
    """The CUDA driver alone."""

    batch = 1

    def __init__(self, name: str) -> None:
        super().__init__("slurm_fraction.nvidia.cuda")
        began = time.monotonic()
        self._cuda = self.module.Cuda()
        self._context = self._cuda.open(0)
        self.context_seconds = time.monotonic() - began

    def take(self, mib: int) -> None:
        self._context.allocate(mib)

    def is_out_of_memory(self, error: Exception) -> bool:
        return bool(getattr(error, "code", None) == self.module.OUT_OF_MEMORY)

    def release(self) -> None:
        self._context.close()
        self._context = self._cuda.open(0)

    def works(self) -> bool:
        self._context.launch()
        self.synchronize()
        return True

    def synchronize(self) -> None:
        self._context.synchronize()

    def matmul(self) -> Step:
        return self.works

    train = matmul


def version(gpu: Arrays) -> None:
    if not gpu.works():
        sys.exit("a matrix product came out wrong")
    say(version=gpu.module.__version__, seconds=time.monotonic() - BEGAN)


def fill(gpu: Arrays, limit_mib: str) -> None:
    """Take memory until it is refused, stay full for the watchdog to see, and then go on working."""
    say(pid=os.getpid(), works=gpu.works(), devices=os.environ.get("CUDA_VISIBLE_DEVICES"))
    say(own_limit_mib=gpu.own_limit_mib())
    held = 0
    for mib in gpu.blocks:
        try:
            while held <= int(limit_mib):
                gpu.take(mib)
                held += mib
        except Exception as error:
            if not gpu.is_out_of_memory(error):
                raise
            say(out_of_memory=True, error=f"{type(error).__name__}: {error}"[:80])
            print(error, flush=True)
        say(held_mib=held)
    time.sleep(3)
    gpu.release()
    # One large block might fit none of the regions that the framework has kept.
    for _ in range(int(limit_mib) // 4 // gpu.blocks[0]):
        gpu.take(gpu.blocks[0])
    say(recovered=gpu.works())


def neighbour(gpu: Arrays, stop: str) -> None:
    gpu.take(256)
    say(working=gpu.works())
    while not os.path.exists(stop):
        # Its guarantee must hold at every moment, also while the others are full.
        gpu.release()
        gpu.take(int(os.environ["SLURM_FRACTION_REQUEST_MIB"]) - 1024)
        for _ in range(10):
            gpu.works()
    say(finished=True)


def context(gpu: Probe, label: str) -> None:
    say(**{label: gpu.context_seconds})


def work(gpu: Probe, seconds: str, sm_pct: str) -> None:
    probe = importlib.import_module("slurm_fraction.usage.probe")
    _, took = probe.work(1, ordinal=0, seconds=float(seconds), sm_pct=int(sm_pct))
    say(took=took, lived=time.monotonic() - BEGAN)


def _rate(gpu: Torch | Probe, step: Step, seconds: float) -> float:
    began, count = time.monotonic(), 0
    while time.monotonic() - began < seconds:
        for _ in range(gpu.batch):
            step()
        gpu.synchronize()
        count += gpu.batch
    return count / (time.monotonic() - began)


def turns(gpu: Torch | Probe, work: str, go: str, count: str, seconds: str) -> None:
    """Warm up with `matmul` or `train`. Then, for each N, work for `seconds` once the file `go`.N exists."""
    step = getattr(gpu, work)()
    _rate(gpu, step, float(seconds))
    say(ready=True)
    for turn in range(int(count)):
        while not os.path.exists(f"{go}.{turn}"):
            time.sleep(0.005)
        say(**{f"per_second_{turn}": _rate(gpu, step, float(seconds))})
    # A context that is torn down would slow another process's last turn.
    while not os.path.exists(f"{go}.end"):
        time.sleep(0.05)


FRAMEWORKS = {"torch": Torch, "jax": Jax, "cupy": Cupy, "probe": Probe}
TASKS: list[Callable[..., None]] = [version, fill, neighbour, context, work, turns]


def main(framework: str, task: str, *arguments: str) -> None:
    {each.__name__: each for each in TASKS}[task](FRAMEWORKS[framework](framework), *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
