"""A loop of `submit` over a function with a large global is quick or says why not, and tasks see every change."""

import logging
import time
import types

import pytest

import farcall
from farcall.submitting import packer, slow_checks

pytestmark = pytest.mark.slow
START = "import collections, logging, numpy as np\nlog, N = logging.getLogger('lab'), 20_000\n"


def script(source):
    space = vars(types.ModuleType("__main__"))
    exec(START + source, space)
    return space


@pytest.mark.parametrize(
    ("table", "change"),
    [
        ("dict.fromkeys(range(N), 0)", "TABLE[7] = 1"),
        ("collections.defaultdict(int, dict.fromkeys(range(N), 0))", "TABLE[7] += 1"),
        ("collections.Counter(range(N))", "TABLE.update([7])"),
        ("{n: [0] for n in range(N)}", "TABLE[7][0] = 1"),
        ("tuple((n, [n] if n == 7 else frozenset([n])) for n in range(N))", "TABLE[7][1].append(1)"),
        ("np.zeros(N)", "TABLE[5:][2] = 1"),
    ],
)
def test_a_function_is_packed_again_only_after_a_change(ex, monkeypatch, table, change):
    space = script(f"TABLE, SMALL = {table}, np.ones(3)\ndef look(): return repr((TABLE[7], SMALL, log.name))")
    look, packed, pack = space["look"], [], packer.Packer._pack_function
    monkeypatch.setattr(ex._run.packer._watched, "age", lambda: None)  # A pause would empty it.
    monkeypatch.setattr(packer.Packer, "_pack_function", lambda *args: packed.append(args[1]) or pack(*args))
    for step in "", "", change, "SMALL[1] = 2":
        exec(step, space)
        packed.clear()
        futures = [ex.submit(look) for _ in range(10)]
        assert [future.result() for future in futures] == [look()] * 10
        assert not step or packed == [look]


def test_a_loop_that_is_mostly_checks_is_told_once_and_share_ends_that(monkeypatch, caplog):
    monkeypatch.setattr(slow_checks, "_FEWEST_SECONDS", 0.1)
    space = script("TABLE = {n: [n] for n in range(5 * N)}\nslow, quick = lambda: TABLE[7], lambda table: table[7]")
    with caplog.at_level(logging.WARNING), farcall.Executor("local", workers=1, progress=False) as ex:
        shared = farcall.share(space["TABLE"])
        assert [future.result() for future in [ex.submit(space["quick"], shared) for _ in range(300)]] == [[7]] * 300
        assert not caplog.records
        deadline = time.monotonic() + 120
        while not caplog.records and time.monotonic() < deadline:
            ex.submit(space["slow"])
        assert [future.result() for future in [ex.submit(space["slow"]) for _ in range(40)]] == [[7]] * 40
    (record,) = caplog.records
    assert "each submit of <lambda> takes" in record.getMessage() and "farcall.share" in record.getMessage()
