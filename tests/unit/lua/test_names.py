"""`report --by name` and gpu_mem:auto take the same jobs for the same work."""

import re

from support.lua import SHIPPED

from slurm_fraction.usage.report.figures.names import DEFAULT_NAMES, work_of

UUID = "0b1c2d3e-0000-4000-8000-123456789abc"
PROGRAM = """
local use, names = ...
local keys = {}
for index, name in ipairs(names) do
    keys[index] = use("history/history_key")({name = name}) or "none"
end
return keys
"""


def test_both_languages_group_names_alike(site):
    listed = re.search(r"\[\[(.*?)\]\]", (SHIPPED / "history/history_key.lua").read_text(), re.DOTALL)[1]
    assert set(listed.split()) == DEFAULT_NAMES
    names = [
        *("wrap", "wrap2", "/bin/bash", "/bash", "bin/bash", "python3.11", "python3x", "parsl.x", "train"),
        *("sys/dashboard/sys/jupyter", UUID, f"a_{UUID}", f"{UUID}x", "nf-A_(1)", "nf-A_(2)", "nf-A", "nf-B"),
        *("A_(1)", "A_(2)", "snakejob.a.1.sh", "snakejob.a.22.sh", "snakejob.b.1.sh", "snakejob.a.x.sh"),
        *("x" * 200 + "a", "x" * 200 + "b", "x" * 199),
    ]
    keys = site.evaluate(PROGRAM, names)
    works = list(map(work_of, names))
    assert [key == "none" for key in keys] == [work is None for work in works]
    assert list(map(keys.index, keys)) == list(map(works.index, works))
