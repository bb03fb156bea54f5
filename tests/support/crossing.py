"""Sends each case of a script from one fresh interpreter to another, in a single pair of processes.

A case is a function of the script, which runs as `__main__`. Under `@travels(expected)` it returns a task
that takes no arguments. Under `@refused(text)` it returns something that has no faithful copy.
"""

import ast
import gc
import importlib
import pickle
import sys
import traceback
from pathlib import Path

import farcall

from .processes import ROOT, run_python

_cases = {}


def travels(expected):
    return lambda build: _cases.setdefault(build.__name__, (build, "travels", expected))


def refused(text):
    return lambda build: _cases.setdefault(build.__name__, (build, "refused", text))


def case_names(script):
    return [
        node.name
        for node in ast.parse(Path(script).read_text()).body
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(mark).startswith(("travels(", "refused(")) for mark in node.decorator_list)
    ]


def cross(script, folder, serializer):
    """The name of each case, and "ok" or what went wrong."""
    env = {"PYTHONPATH": str(ROOT / "tests"), "PYTHONFAULTHANDLER": "1"}
    box = Path(folder) / "box"
    run_python(script, box, serializer, cwd=folder, env=env)
    run_python("-c", "from support.crossing import receive; receive()", box, serializer, cwd=folder, env=env)
    return pickle.loads(box.read_bytes())


def _dumps():
    if sys.argv[2] != "farcall":
        farcall.install()
    return importlib.import_module(sys.argv[2]).dumps


def _send(dumps, build, wanted, expected):
    task = build()
    if wanted == "refused":
        try:
            dumps(task)
        except farcall.PackError as error:
            assert expected in str(error) and error.advice, error
            return "ok"
        return "was not refused"
    payload = dumps(task)
    assert sys.argv[2] != "farcall" or dumps(task) == payload, "packs to other bytes the second time"
    assert (local := task()) == expected, f"gives {local!r} at the sender"
    return payload, expected


def _receive(dumps, payload, expected):
    task = pickle.loads(payload)
    gc.collect(1)
    sent_on = dumps(task)
    assert (got := task()) == expected, f"gives {got!r} at the receiver"
    assert (got := pickle.loads(sent_on)()) == expected, f"gives {got!r} when sent on"
    return "ok"


def _outcome(step, *args):
    try:
        return step(*args)
    except Exception:
        return traceback.format_exc()


def send():
    dumps = _dumps()
    Path(sys.argv[1]).write_bytes(pickle.dumps({name: _outcome(_send, dumps, *c) for name, c in _cases.items()}))


def receive():
    box, dumps = Path(sys.argv[1]), _dumps()
    outcomes = pickle.loads(box.read_bytes())
    for name, sent in outcomes.items():
        print(name, flush=True)
        outcomes[name] = sent if isinstance(sent, str) else _outcome(_receive, dumps, *sent)
    box.write_bytes(pickle.dumps(outcomes))
