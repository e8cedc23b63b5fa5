"""The trap that job_submit puts into a script that may be retried changes nothing else."""

from __future__ import annotations

import os
import shutil
import subprocess

import pytest

TRAP = """trap 'set -- $?; trap "" TERM; "${SLURM_FRACTION_ON_EXIT:-:}" $1 || :' EXIT; """
BODIES = [
    "set -eu\necho $LINENO $# $?\nfalse\necho never\n",
    "\n# a note \\\n  \t\n  # another\n\tgreet() {\n  echo hello\n}\ngreet\nexit 3\n",
    "cat <<END\n# no comment\n\nEND\n",
    "! true\n",
    "\\\necho continued",
    "case a in\n a) (exit 4);;\nesac\n",
    "trap 'echo own $?' EXIT\nexit 5\n",
    'cd "$(dirname "$0")"\n(echo inner)\nkill -TERM $$\n',
    'cat "$0" >/dev/null\ncp "$0" /dev/null\nexit 7\n',
    '"$SHELL_OF_TEST" -c "exit 6"\n',
]
#: Each is also a program in another language, reads itself by position, or is no shell's.
LEFT_ALONE = [
    '#!/bin/sh\n"exec" "python3" "$0" "$@"\nprint(1)\n',
    '#!/bin/bash\n""":"\na\nb\nc\nd\ne\nexec python3 "$0"\n"""\nprint(1)\n',
    "#!/bin/sh\neval 'exec perl -S $0 ${1+\"$@\"}'\n  if 0;\n",
    '#!/bin/sh\n//usr/bin/env go run "$0"; exit\n',
    '#!/bin/sh\npython3 -x "$0"; exit\n',
    '#!/bin/sh\na\nb\nc\nd\ne\ntail -c +90 "$0" | tar x\nexit\n',
    "#!/usr/bin/env python3\nprint(1)\n",
    "#!/usr/bin/env -S conda run bash\ntrue\n",
    "#!/bin/tcsh\ntrue\n",
    "#!/bin/bash -r\ntrue\n",
    "#!/bin/sh\n# nothing\n",
    f"#!/bin/sh\n#SBATCH -N1\n{TRAP}true\n",
]


def submitted(site, script):
    return site.submit("gpu_mem:4G,gpu_retry:1", script=script, environment={}).accepted()["script"]


@pytest.mark.parametrize(
    "line",
    [
        "#!/bin/sh",
        "#! /bin/zsh -l",
        "#!/bin/ksh",
        "#!/usr/bin/env dash",
        "#!/bin/env -S -i A=b /bin/bash -eu",
    ],
)
def test_the_trap_goes_before_the_first_command(site, line):
    head = f"{line}\n#SBATCH -N1\n\n  # a note\n"
    assert submitted(site, head + "  one\ntwo\n") == f"{head}{TRAP}  one\ntwo\n"


@pytest.mark.parametrize("script", LEFT_ALONE)
def test_a_script_that_the_trap_would_change_is_left_alone(site, script):
    assert submitted(site, script) == script


@pytest.mark.parametrize("body", BODIES)
def test_a_script_does_the_same_with_the_trap(site, tmp_path, body):
    original = "#!/bin/sh\n" + body
    changed = submitted(site, original)
    assert changed.replace(TRAP, "") == original != changed
    hook, script, told = tmp_path / "hook", tmp_path / "script", tmp_path / "told"
    hook.write_text(f'#!/bin/sh\necho "$1" >>{told}\nexit 9\n')
    hook.chmod(0o755)
    for shell in filter(None, map(shutil.which, ("bash", "dash", "zsh", "ksh"))):
        results = []
        told.write_text("")
        for text, variables in ((original, {}), (changed, {}), (changed, {"SLURM_FRACTION_ON_EXIT": hook})):
            script.write_text(text)
            env = {"PATH": os.environ["PATH"], "SHELL_OF_TEST": shell, **variables}
            done = subprocess.run([shell, script], env=env, capture_output=True, timeout=60)
            results.append((done.returncode, done.stdout, done.stderr))
        assert results[0] == results[1] == results[2]
        if "trap" not in body and "kill" not in body:
            assert told.read_text() == f"{results[0][0]}\n"


@pytest.mark.parametrize(
    ("script", "warns"),
    [
        ("#!/bin/sh\ntrain\n", False),
        ("#!/bin/sh\n# trap it on EXIT\ntrap save TERM\ntrain\n", False),
        ("#!/bin/sh\ntrap 'clean; $SLURM_FRACTION_ON_EXIT $s' EXIT\n", False),
        ("#!/bin/sh\ntrap clean EXIT\ntrain\n", True),
        ("#!/bin/sh\nset -e\n  trap clean INT EXIT\n", True),
        ("#!/usr/bin/python3\ntrain()\n", True),
    ],
)
def test_an_array_is_warned_if_only_the_epilog_can_retry_it(site, script, warns):
    for tasks in ("1-3", None):
        result = site.submit("gpu_mem:4G,gpu_retry:1", script=script, environment={}, array_inx=tasks)
        assert ("afterok" in result.message) == (warns and bool(tasks))
