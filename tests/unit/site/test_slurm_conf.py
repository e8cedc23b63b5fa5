"""Reading Slurm's files."""

import re
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from slurm_fraction.core import hostlist
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.files import edits
from slurm_fraction.slurm.conf import syntax
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.gres import Gres


def read(tmp_path, text, **others):
    for name, content in {"slurm": text, **others}.items():
        (tmp_path / f"{name}.conf").write_text(content)
    return SlurmConf(tmp_path / "slurm.conf")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("key = a # b", "a"),
        ('Other=1\tKEY="a b"', "a b"),
        ("Key=a\\#b", "a#b"),
        ("Key=a,\\ # why\r\nb\r\n", "a,b"),
        ("Key=a\\\\\nOther=b", "a\\"),
        ("Key=first\nKey=last", "last"),
        ("Key=a=1,b=2", "a=1,b=2"),
        ("#Key=a\nNodeName=n Key=b", None),
    ],
)
def test_values(text, value, tmp_path):
    assert read(tmp_path, text).get("Key") == value


@pytest.mark.parametrize(
    ("text", "others", "message"),
    [
        ("A=1\nB=2 stray", {}, "slurm.conf:2: expected Key=value, found 'stray'"),
        ("A=1\rB=2\r", {}, "slurm.conf:1: lines end in a carriage return alone"),
        ("A=1\xa0B=2", {}, "slurm.conf:1: holds a no-break space"),
        ("A=1\n\0", {}, "slurm.conf:2: holds a NUL byte"),
        ("Include a.conf", {"a": "\ninclude slurm.conf\n"}, "a.conf:2: Include loop"),
        ("Include gone.conf", {}, "slurm.conf:1: the included file"),
        ("Include %c.conf", {}, "before ClusterName"),
        ("Include a.conf\n" * 99, {"a": "Include b.conf\n" * 99, "b": ""}, "more than 4096 Includes"),
        ("NodeName=a\nNodeName=a", {}, "slurm.conf:2: a is already defined at"),
        ("NodeName=a[1-", {}, "slurm.conf:1: NodeName: the brackets"),
        ("NodeName=a[9-1]", {}, "is not a range"),
        ("NodeName=a[1-99999999999]", {}, "stands for more than"),
        ("NodeName=a[1-999]b[1-999]", {}, "stands for more than"),
        ("#" * (9 << 20), {}, "larger than the limit of 8 MiB"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_fault_is_named_with_file_and_line(text, others, message, tmp_path):
    with pytest.raises(FractionError, match=re.escape(message)):
        _ = read(tmp_path, text, **others).nodes


def test_defaults_add_up_and_partitions_spell_out_their_nodes(tmp_path):
    conf = read(
        tmp_path,
        "NodeName=DEFAULT Gres=gpu:2\nNodeName=default Features=x,y\nNodeName=a[1-2]\nNodeName=b Features=z\n"
        "NodeSet=s Feature=y\nPartitionName=DEFAULT Nodes=ALL\nPartitionName=p Nodes=s Default=yes\n"
        'PartitionName=q\nPartitionName=r Nodes=""\n',
    )
    assert conf.nodes["b"].count("gpu") == 2
    assert [conf.members(p) for p in conf.partitions.values()] == [{"a1", "a2"}, {"a1", "a2", "b"}, set()]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("gpu", ("gpu", None, 1)),
        ("gpu:2080ti", ("gpu", "2080ti", 1)),
        ("GPU:3090:4(S:0-1)", ("gpu", "3090", 4)),
        ("bandwidth:lustre:no_consume:4G", ("bandwidth", "lustre", 4 << 30)),
    ],
)
def test_gres_items(text, parts):
    assert Gres.parse(text) == Gres(*parts, text, text.partition("(")[2][:-1])


def test_host_lists_keep_order_and_padding():
    assert hostlist.expand("b[09-10,1],r[1-2]n[0],a") == ["b09", "b10", "b1", "r1n0", "r2n0", "a"]
    assert hostlist.fold(["n08", "n09", "n10", "n3", "m"]) == "n[08-10,3],m"


seeded = settings(derandomize=True, max_examples=200, deadline=None)


@seeded
@given(st.lists(st.from_regex(r"[ab]?[0-9]{1,3}x?", fullmatch=True), max_size=8))
def test_folding_loses_nothing(names):
    assert hostlist.expand(hostlist.fold(names)) == names


PIECES = ["Key=", "key = ", "a", ",", '"', " ", "\t", "\\", "#", "\n", "\r\n", "B=1", "\\\n", "é"]


@seeded
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sampled_from(["x", "a b", "a,#"]))
def test_any_readable_file_takes_a_setting_and_gives_it_back(rest, value):
    path, text = Path("/nowhere/slurm.conf"), f"A=1 {rest}"
    try:
        conf = SlurmConf(path, lambda _: text)
    except FractionError:
        assume(False)
    assert "".join(statement.text for statement in syntax.parse(text, path)) == text
    editor = edits.Editor(conf)
    editor.set("Key", value)
    edited = editor.texts()[path]
    assert SlurmConf(path, lambda _: edited).get("Key") == value
    assert edits.undo(edited, path) == text
