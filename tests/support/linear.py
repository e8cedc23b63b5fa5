"""Finding every pattern and every reader of text that root or the planner loads, and text that slows them.

A backtracking matcher is slow only on text in which one part repeats: a start, the part many times, and
an end that fails. The parts are taken from the pattern itself, so a new pattern needs no case of its own.
"""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import itertools
import multiprocessing
import re
import signal
import sys
import threading
import time
import warnings
from typing import NamedTuple

from support.modules import ROOTS_ENTRY_POINTS, loaded_by

#: Its public name is deprecated from Python 3.11 on.
_parser = getattr(re, "_parser", None) or importlib.import_module("sre_parse")

_METHODS = ("match", "fullmatch", "search", "findall", "finditer", "split", "sub", "subn")
_CATEGORIES = {"CATEGORY_DIGIT": "1", "CATEGORY_SPACE": " ", "CATEGORY_WORD": "a1"}


def modules():
    """A `__main__` would run if it were imported, and only reads its arguments."""
    names = loaded_by(*ROOTS_ENTRY_POINTS, "planner.live.service")
    return [importlib.import_module(name) for name in sorted(names) if not name.endswith("__main__")]


@functools.cache
def nodes(module):
    return list(ast.walk(ast.parse(inspect.getsource(module))))


class Use(NamedTuple):
    pattern: re.Pattern
    #: `match`, `fullmatch`, or `findall` for every method that tries each position.
    method: str

    def __call__(self, text):
        return getattr(self.pattern, self.method)(text)


def _value(node, module):
    """A pattern's text or flags. A local variable in an f-string stands for a number or an escaped name."""
    if isinstance(node, ast.JoinedStr):
        return "".join(str(_value(part, module)) for part in node.values)
    if isinstance(node, ast.FormattedValue):
        try:
            return _value(node.value, module)
        except NameError:
            return "1"
    return eval(compile(ast.Expression(node), module.__file__, "eval"), vars(module))


def _methods_on(call, module):
    """How a compiled pattern is used. One that is handed on, or is public, may be used in any way."""
    targets = [
        node.targets[0] for node in nodes(module) if isinstance(node, ast.Assign) and node.value is call
    ]
    name = ast.unparse(targets[0]) if targets else ""
    used = [n.attr for n in nodes(module) if isinstance(n, ast.Attribute) and ast.unparse(n.value) == name]
    mentions = [
        n for n in nodes(module) if isinstance(n, (ast.Name, ast.Attribute)) and ast.unparse(n) == name
    ]
    return used if len(mentions) == len(used) + 1 and not hasattr(module, name.lstrip("_")) else ["search"]


def uses(module):
    """Raises NameError for a pattern that is not written where it is used, and so cannot be tested."""
    found = set()
    for node in nodes(module):
        if isinstance(node, ast.ImportFrom):
            assert node.module != "re", f"{module.__name__} must write `re.` before each function"
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
            continue
        # fraction.yaml's values give their patterns to `matching`.
        if node.func.attr == "matching":
            found.add(Use(re.compile(_value(node.args[0], module), re.ASCII), "fullmatch"))
        elif ast.unparse(node) == "re.fullmatch(pattern, self.text(), re.ASCII)":
            continue
        elif ast.unparse(node.func.value) == "re" and node.func.attr in ("compile", *_METHODS):
            others = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
            flags = [other for other in others if re.fullmatch(r"[re.A-Z| ]+", ast.unparse(other))]
            flags = [_value(flag, module) for flag in flags if ast.unparse(flag).startswith("re.")]
            pattern = re.compile(_value(node.args[0], module), *flags)
            for method in _methods_on(node, module) if node.func.attr == "compile" else [node.func.attr]:
                found.add(Use(pattern, method if method in ("match", "fullmatch") else "findall"))
    return sorted(found, key=repr)


def _character(items, choice):
    """One that is in a class such as `[a-z_]`."""
    if str(items[0][0]) == "NEGATE":
        return "a1"[choice % 2]
    kind, value = items[choice % len(items)]
    if str(kind) == "CATEGORY":
        options = _CATEGORIES.get(str(value), "-" if "WORD" in str(value) else "a1")
        return options[choice % len(options)]
    return chr(value[0] if str(kind) == "RANGE" else value)


def _pieces(tree, choice):
    """Text that goes through the pattern by the branches with this number. Literal runs are one piece."""
    for is_literal, run in itertools.groupby(tree, lambda item: str(item[0]) == "LITERAL"):
        if is_literal:
            yield "".join(chr(value) for _, value in run)
            continue
        for kind, value in ((str(kind), value) for kind, value in run):
            if kind == "IN":
                yield _character(value, choice)
            elif kind in ("ANY", "NOT_LITERAL"):
                yield "a1"[choice % 2]
            elif kind == "BRANCH":
                yield from _pieces(value[1][choice % len(value[1])], choice // len(value[1]))
            elif kind.endswith("_REPEAT"):
                yield from list(_pieces(value[2], choice)) * max(1, value[0])
            elif kind == "SUBPATTERN" or (kind == "ASSERT" and value[0] > 0):
                yield from _pieces(value[-1], choice)


class Pump(NamedTuple):
    start: str
    part: str
    end: str

    def text(self, size):
        return self.start + self.part * (size // len(self.part)) + self.end


def pumps(pattern):
    """Each run of pieces as the part, after the pieces before it, and each start of a match on many lines."""
    tree, found = _parser.parse(pattern.pattern, pattern.flags), set()
    for pieces in {tuple(_pieces(tree, choice)) for choice in range(pattern.pattern.count("|") * 2 + 2)}:
        for first, last in itertools.combinations(range(len(pieces) + 1), 2):
            start, part = "".join(pieces[:first]), "".join(pieces[first:last])
            if not first or last - first <= 4:
                found.update(Pump(start, part, end) for end in ("", "\n\0"))
            if not first:
                found.update(Pump("", part + between, "") for between in "\n ,")
    return sorted(found)


class _Effect(Exception):
    pass


def _refuse_effects(event, _):
    if event.partition(".")[0] in ("open", "os", "socket", "subprocess", "shutil", "sqlite3", "_thread"):
        raise _Effect(event)


def _try_all(read, candidates, size, limit, current):
    """In a child, which the kernel ends at the limit, since a match need not heed a signal's handler."""

    def cpu_seconds(at, length):
        current.value, text, began = at, candidates[at].text(length), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, limit)
        read(text)
        return time.process_time() - began

    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # A thread that a reader starts is refused its file too.
    threading.excepthook = lambda _: None
    sys.addaudithook(_refuse_effects)
    for at in sorted(range(len(candidates)), key=lambda at: cpu_seconds(at, 8 << 10))[-2:]:
        cpu_seconds(at, size)
    current.value = -1


def slow_pump(read, candidates, size, limit):
    """The candidate that takes more than `limit` seconds of CPU time, or exhausts the stack, if any.

    The machine's load adds nothing to CPU time. All are ranked on a small text, and the slowest run in full.
    """
    forking = multiprocessing.get_context("fork")
    current = forking.RawValue("i", 0)
    child = forking.Process(target=_try_all, args=(read, candidates, size, limit, current))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork while other tests' threads run.
        child.start()
    child.join()
    return candidates[current.value] if current.value >= 0 else None


#: What a reader is given for a parameter that is not text.
_PLAIN = {"int": 1, "float": 1.0, "bool": False, "frozenset[str]": frozenset("a"), "list[str]": ["a"]}


def _reader(function, name, others):
    def read(text):
        try:
            result = function(**others, **{name: text})
            if inspect.isgenerator(result):
                list(itertools.islice(result, len(text)))
        except (RecursionError, MemoryError):
            raise
        except Exception:
            pass  # Only the time counts here.

    return read


def readers(module):
    """By name, each text parameter of each function that turns plain values into a value.

    A function that opens a file or a socket, or starts a program, is ended before it does.
    """
    own = [item for item in vars(module).values() if getattr(item, "__module__", None) == module.__name__]
    methods = [
        m for item in own if inspect.isclass(item) for _, m in inspect.getmembers(item, inspect.ismethod)
    ]
    found = {}
    for function in (*filter(inspect.isfunction, own), *methods):
        signature = inspect.signature(function)
        kinds = {
            name: getattr(parameter.annotation, "__name__", parameter.annotation)
            for name, parameter in signature.parameters.items()
            if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
        }
        values = {name: {**_PLAIN, "str": "a"}.get(kind) for name, kind in kinds.items()}
        # A function that returns nothing or an exit status is there for its effects.
        is_action = signature.return_annotation in (None, "None") or function.__name__ in ("main", "check_in")
        if None not in values.values() and not is_action:
            for name in (name for name, kind in kinds.items() if kind == "str"):
                others = {key: value for key, value in values.items() if key != name}
                found[f"{function.__qualname__}({name})"] = _reader(function, name, others)
    return found


def pumps_for_readers(module):
    """From the short texts that the module's code names, and the starts of its patterns' matches."""
    constants = {n.value for n in nodes(module) if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    parts = {text for text in constants if 0 < len(text) <= 3} | {*'a1 \n,(["', "a[1-99999]", "[1-9]", "a=a "}
    found = {Pump("", part, end) for part in parts for end in ("", "[1-99999]")}
    for use in uses(module):
        found.update([pump for pump in pumps(use.pattern) if not pump.start and not pump.end][::7])
    return sorted(found)
