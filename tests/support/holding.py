"""Job scripts whose use of memory is certain to be measured, however loaded the machine."""


def seen_holding(gib, *options):
    """Shell that holds memory in the background, and goes on once the agent has sampled it."""
    peak = "slurm-fraction status --json | sed -n 's/.*\"peak_mib\": \\([0-9]*\\).*/\\1/p'"
    seen = f'[ "0$({peak})" -ge $(({gib} * 1024)) ]'
    probe = f"slurm-fraction probe hold $(({gib}))G --seconds 600 {' '.join(options)}"
    return f"{probe} &\nuntil sleep 0.6 && {seen}; do :; done\necho seen\n"


def always_busy(c, gib):
    """A command that holds memory under one long kernel, which leaves no gap while the host starves it."""
    program = (
        f"from slurm_fraction.nvidia.cuda import Cuda; gpu = Cuda().open(0); gpu.allocate({gib * 1024}); "
        "gpu.launch(600); print('holding', flush=True); gpu.synchronize()"
    )
    return f'{c.sandbox.python} -I -c "{program}"'
