"""Containers keep the limit at the watched level, where it rests on MPS, with no flag of the user's."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from slurm_fraction.node.limit import environment

#: The image is empty but for the host's /usr, so the client is the driver's library and Python alone.
CLIENT = """
import ctypes as c
cuda, context = c.CDLL("{lib}/libcuda.so.1"), c.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0), cuda.cuCtxSetCurrent(context)
print(*(cuda.cuMemAlloc_v2(c.byref(c.c_uint64()), c.c_size_t(3 << 30)) for _ in range(2)))
"""
LIMITED = "0 2"


@pytest.fixture
def image(public_tmp):
    root = public_tmp / "image"
    for name in ("usr", "proc", "sys", "dev", "tmp", "etc", "run", "var/tmp", "root"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64", "sbin"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group"):
        shutil.copy(f"/etc/{name}", root / "etc")
    return root


def client(c):
    """The command, and what stands in for `--nv`: the simulated driver's files."""
    driver = c.sandbox.driver_dir
    return ["/usr/bin/python3", "-IS", "-c", CLIENT.format(lib=driver / "lib")], ["/usr", str(driver)]


PROGRAM = shutil.which("apptainer", path=f"{os.defpath}:{sys.prefix}/apptainer/bin")


@pytest.fixture
def apptainer(watched_cluster, image):
    """A function that gives the shell's line for a command in the image, which the user owns.

    The line names Apptainer by its full path, and so passes by our wrapper, unless `program` is given.
    """
    c = watched_cluster
    # With --writable, the user's own binds need their mount points as they do with a whole GPU.
    (image / c.sandbox.driver_dir.relative_to("/")).mkdir(parents=True)
    shutil.chown(image, c.alice)
    if not PROGRAM or c.run(PROGRAM, "exec", "-B/usr", image, "true", check=False).returncode:
        pytest.skip("needs Apptainer, and user namespaces")
    binds = ",".join(client(c)[1])
    # The sandbox's run_dir lies in /tmp, which would show it to the container without our help.
    start = f"exec --no-mount=home,tmp,cwd -B{binds}"
    return lambda flags, *command, program=PROGRAM: f"{program} {start} {flags} {image} {shlex.join(command)}"


def in_fraction(c, *lines, **how):
    return c.run("srun", "--gres=gpu_mem:4G", "sh", "-ec", "\n".join(lines), **how)


def on_path(c):
    return {"PATH": f"{Path(PROGRAM).parent}:{c.out('printenv', 'PATH')}"}


def test_apptainer(watched_cluster, apptainer):
    flags = ["", "--cleanenv", "--containall", "--compat", "--no-mount=sys", "--writable"]
    flags += ["--writable --contain", "--writable --containall", "--writable --no-mount=bind-paths"]
    done = in_fraction(watched_cluster, *(apptainer(each, *client(watched_cluster)[0]) for each in flags))
    assert done.stdout.splitlines() == [LIMITED] * len(flags)
    assert "SINGULARITY" not in done.stderr


def test_a_steps_own_limit_holds_in_a_container(watched_cluster, apptainer):
    c = watched_cluster
    step = f"srun --gres=gpu_mem:4G {apptainer('--containall', *client(c)[0])}"
    job = c.sbatch("--gres=gpu_mem:20G", script=step)
    refusals = c.record(job)["refusals"]
    # The agent's notice of the step's refusal can come before or after the client's last line.
    said = [line for line in c.output(job).splitlines() if "a step of job" not in line]
    assert (refusals, said[-1]) == ("na", LIMITED)


@pytest.mark.parametrize("flags", ["", "--containall"])
def test_a_refusal_in_a_container_reaches_the_record(watched_cluster, apptainer, flags):
    c = watched_cluster
    job = c.sbatch("--gres=gpu_mem:4G", script=apptainer(flags, *client(c)[0]))
    assert c.record(job).items() >= {"oom": "1", "refusals": "1"}.items()


def test_a_scripts_own_cuda_log_file_reaches_the_container(watched_cluster, apptainer):
    c = watched_cluster
    show = apptainer("", "printenv", "CUDA_LOG_FILE", program="apptainer")
    assert in_fraction(c, "export CUDA_LOG_FILE=stderr", show, env=on_path(c)).stdout == "stderr\n"


@pytest.mark.parametrize("before", [{}, {"APPTAINER_MOUNT": "type=bind,source=/etc,destination=/root"}])
def test_a_users_own_mounts_keep_the_limit(watched_cluster, apptainer, before):
    own = ":" if before else "export APPTAINER_BIND=/etc:/root"
    lines = own, apptainer("", *client(watched_cluster)[0]), apptainer("", "ls", "/root/passwd")
    done = in_fraction(watched_cluster, *lines, env=before)
    assert done.stdout.splitlines() == [LIMITED, "/root/passwd"]
    assert "SINGULARITY" not in done.stderr


NAMES = ["XLA_PYTHON_CLIENT_PREALLOCATE", "TF_FORCE_GPU_ALLOW_GROWTH", "CUDF_PANDAS_RMM_MODE"]
NAMES += ["CUPY_GPU_MEMORY_LIMIT", "OLLAMA_CONTEXT_LENGTH"]
SHOW = ["sh", "-c", "echo " + " ".join(f"${name}" for name in NAMES)]


def set_in_image(image, line):
    scripts = image / ".singularity.d/env"
    scripts.mkdir(parents=True)
    (scripts / "90-environment.sh").write_text(f"{line}\n")
    (scripts / "99-base.sh").touch()


def test_a_container_gets_the_frameworks_defaults_or_the_users_values(watched_cluster, apptainer):
    c = watched_cluster
    own_file = c.write("own.env", "OLLAMA_CONTEXT_LENGTH=9\n")
    clean = ["--cleanenv", "--compat", "-wC", "-e --no-eval", f"-e --env-file {own_file}"]
    done = in_fraction(
        c,
        shlex.join(SHOW),
        apptainer("", *SHOW),
        apptainer("", *SHOW, program="APPTAINER_CONTAINALL=1 singularity"),
        *(apptainer(flags, *SHOW, program="apptainer") for flags in clean),
        f"export {NAMES[0]}=a APPTAINERENV_{NAMES[1]}=b SINGULARITYENV_{NAMES[2]}=c {NAMES[3]}=d",
        *(apptainer(f"{flags} --env {NAMES[4]}=e", *SHOW, program="apptainer") for flags in ("", "-e")),
        env=on_path(c),
    )
    outside, *inside = done.stdout.splitlines()
    assert re.fullmatch(r"false true async \d{10} 4096", outside)
    assert inside == [*[outside] * 6, outside.replace(" 4096", " 9"), "a b c d e", "a b c d e"]
    assert not re.search(f"WARNING.*({'|'.join(NAMES)})", done.stderr)


def test_a_scripts_settings_mean_the_same_as_with_a_whole_gpu(watched_cluster, apptainer, image):
    c = watched_cluster
    set_in_image(image, f"export {NAMES[1]}=image")
    own_file = c.write("own.env", "OWN=file\n")
    cases = [
        ("CUDA_VISIBLE_DEVICES=", "", "CUDA_VISIBLE_DEVICES", ""),
        ("CUDA_VISIBLE_DEVICES=7", "", "CUDA_VISIBLE_DEVICES", "7"),
        ("SINGULARITYENV_CUDA_VISIBLE_DEVICES=", "-e", "CUDA_VISIBLE_DEVICES", ""),
        (f"SINGULARITY_ENV_FILE={own_file}", "", "OWN", "file"),
        (f"{NAMES[0]}=true", f"--env-file {own_file}", NAMES[0], "true"),
        ("", "", NAMES[1], "image"),
        ("", "--cleanenv", NAMES[1], "image"),
    ]
    script = "\n".join(
        apptainer(flags, "sh", "-c", f'echo "[${name}]"', program=f"{setting} {program}")
        for program in ("apptainer", PROGRAM)
        for setting, flags, name, _ in cases
    )
    for gres in ("--gres=gpu:1", "--gres=gpu_mem:4G"):
        done = c.run("srun", gres, "sh", "-ec", script, env=on_path(c))
        assert done.stdout.splitlines() == [f"[{case[-1]}]" for case in cases] * 2
        assert "different value" not in done.stderr


@pytest.mark.parametrize("before", [{}, {"APPTAINER_MOUNT": "type=bind,src=/etc,dst=/run"}])
def test_mounts_that_a_script_sets_anew_join_ours(watched_cluster, apptainer, before):
    c, mount = watched_cluster, "type=bind,src=/etc,dst=/root"
    settings = ["APPTAINER_BIND=/etc:/root", "SINGULARITY_BIND=/etc:/root", f"APPTAINER_MOUNT={mount}"]
    if not before:
        settings.append(f"SINGULARITY_MOUNT={mount}")
    command = ["sh", "-c", f"ls /root/passwd && {shlex.join(client(c)[0])}"]
    lines = [apptainer("--writable", *command, program=f"{setting} apptainer") for setting in settings]
    done = in_fraction(c, *lines, env={**before, **on_path(c)})
    assert done.stdout.splitlines() == ["/root/passwd", LIMITED] * len(lines)
    assert "different value" not in done.stderr


def test_a_task_that_can_open_other_gpus_names_its_own_to_containers(watched_cluster, apptainer):
    c, show = watched_cluster, ["sh", "-c", 'echo "[$CUDA_VISIBLE_DEVICES]"']
    # The simulator's device cgroup is a preloaded library, so without it the TaskProlog can open every GPU.
    script = [
        f"said=$(env -u LD_PRELOAD {c.sandbox.slurm_conf.parent}/fraction/task_prolog)",
        """eval "$(echo "$said" | grep -E '^export [A-Z_]*(CUDA_VISIBLE_DEVICES|DEFAULTS)=')\"""",
        shlex.join(show),
        apptainer("--cleanenv", *show),
        apptainer("--cleanenv", *show, program="apptainer"),
        apptainer("", *show, program="CUDA_VISIBLE_DEVICES= apptainer"),
        apptainer("", *show, program="SINGULARITYENV_CUDA_VISIBLE_DEVICES= apptainer"),
        apptainer("--env CUDA_VISIBLE_DEVICES=", *show, program="apptainer"),
    ]
    done = in_fraction(c, *script, env=on_path(c))
    own, *inside = done.stdout.splitlines()
    assert own != "[]"
    assert inside == [own, own, "[]", "[]", "[]"]
    assert "different value" not in done.stderr


def test_a_later_path_and_srun_keep_the_limit(watched_cluster, apptainer):
    c = watched_cluster
    script = [
        f"PATH={Path(PROGRAM).parent}:$PATH",
        apptainer("--containall", *client(c)[0], program="apptainer"),
        "export APPTAINER_MOUNT=type=bind,src=/etc,dst=/root",
        apptainer("--containall", *client(c)[0], program="srun apptainer"),
        apptainer("--containall", "printenv", NAMES[0], program="srun apptainer"),
    ]
    said = c.out(
        "salloc", "--gres=gpu_mem:4G", "srun", "sh", "-ec", "export SLURM_OVERLAP=1\n" + "\n".join(script)
    )
    assert said.splitlines() == [LIMITED, LIMITED, "false"]


def test_the_wrapper_stands_only_for_a_program_that_is_there(watched_cluster):
    c = watched_cluster
    own = Path(c.write("singularity", '#!/bin/sh\necho "$SINGULARITYENV_TF_FORCE_GPU_ALLOW_GROWTH $*"\n'))
    script = "command -v apptainer || echo none; PATH=$PATH:/usr/bin singularity exec -e 'a  b'"
    srun = ["env", f"PATH={own.parent}", c.out("sh", "-c", "command -v srun"), "--gres=gpu_mem:4G"]
    assert c.out(*srun, "/bin/sh", "-c", script).splitlines() == ["none", "true exec -e a  b"]
    assert c.out(*srun, "singularity", "exec", "-e") == "true exec -e"


def test_cleanenv_still_drops_everything_else(watched_cluster, apptainer):
    c, line = watched_cluster, apptainer("--cleanenv", "env", program="apptainer")
    whole, fraction = (
        {
            pair.partition("=")[0]
            for pair in c.out("srun", gres, "sh", "-c", line, env=on_path(c)).splitlines()
        }
        for gres in ("--gres=gpu:1", "--gres=gpu_mem:4G")
    )
    ours = ("CUDA_", "SLURM_FRACTION_", "XLA_", "TF_", "CUDF_", "CUPY_", "OLLAMA_")
    assert {name for name in fraction if not name.startswith(ours)} == whole


def test_a_contained_client_of_an_old_driver_shares_the_servers_memory(watched_cluster, apptainer):
    lines = environment._for_containers({}, Path("/run/x/socket"), "570.1")
    bind = next(line for line in lines if "shm" in line).split()[1]
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        for flags in ("--containall", "--writable --contain", ""):
            watched_cluster.run("sh", "-c", apptainer(f"{flags} -B{bind}", "ls", file.name))


def test_a_job_that_a_fraction_submits_inherits_nothing_for_containers(watched_cluster):
    show = "env | grep -E '^(APPTAINER|SINGULARITY)' | sort | xargs"
    inner = f"sbatch --quiet --wait --output=inner.out --wrap {show!r}; cat inner.out"
    said = watched_cluster.out(
        "srun", "--gres=gpu_mem:4G", "sh", "-c", inner, env={"APPTAINER_BIND": "/data"}
    )
    assert said == "APPTAINER_BIND=/data"


def test_a_job_that_a_fraction_submits_has_the_users_path(watched_cluster):
    program = Path(watched_cluster.write("singularity", "#!/bin/sh\n"))
    env = {"PATH": f"{program.parent}:{watched_cluster.out('printenv', 'PATH')}"}
    whole = watched_cluster.out("srun", "printenv", "PATH", env=env)
    inner = "PATH=/own:$PATH sbatch --quiet --wait --output=path.out --wrap 'printenv PATH'; cat path.out"
    said = in_fraction(watched_cluster, inner, env=env).stdout.strip()
    assert list(dict.fromkeys(said.replace("/own:", "").split(":"))) == list(dict.fromkeys(whole.split(":")))
    assert "/own:" in said
