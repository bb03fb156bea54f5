"""A function and its arguments travel apart, unless a task could tell."""

import random
import types

import pytest

import farcall
from farcall.packing.inspection.sharing import Reach, SharedState, shared_state_between
from farcall.packing.parts import pack

from support.processes import run_script

SETTING = """
import dataclasses, heapq, json, logging, random, types
import numpy as np
LOG, TOTAL, FLAT, NESTED, GRID = [], 0, {"k": 2}, {"rows": []}, np.zeros(4)
BOX, RNG, log, LARGE = types.SimpleNamespace(n=0), random.Random(0), logging.getLogger("x"), list(range(200_000))
def run(callback):
    return LOG, TOTAL, FLAT["k"], NESTED["rows"], GRID, BOX.n, RNG.random(), log.info("")
"""


@pytest.mark.parametrize(
    ("body", "together"),
    [
        ("LOG.append(x)", True),
        ("heapq.heappush(LOG, x)", True),
        ("global TOTAL; TOTAL += x", True),
        ("FLAT[str(x)] = 1", True),
        ("FLAT['k'] += 1", True),
        ("rows = NESTED['rows']; rows.append(x)", True),
        ("GRID[1:] = x", True),
        ("BOX.n += 1", True),
        ("[LOG.append(y) for y in x]", True),
        ("np.add(GRID, x, out=GRID)", True),
        ("return FLAT.get(x)", True),
        ("return GRID.sum()", True),
        ("return TOTAL + np.sum(x) + len(json.dumps(x))", False),
        ("log.warning(x); LARGE.append(x)", False),
    ],
)
def test_a_callback_needs_the_function_only_if_both_use_something_changeable(body, together):
    pytest.importorskip("numpy")
    space = vars(types.ModuleType("__main__"))
    setting = SETTING.replace("LOG, TOTAL, FLAT[", "len(LOG), TOTAL, FLAT[").replace("RNG.random()", "RNG")
    exec(f"{setting}\ndef callback(x): {body}", space)
    run, arguments = space["run"], [space["callback"]]
    assert (
        shared_state_between(Reach(pack(run).callables), {}, pack(arguments), arguments) >= SharedState.STATE
    ) is together


def test_tasks_give_what_a_plain_call_gives(tmp_path):
    run_script(
        tmp_path,
        """
        import dataclasses, functools, warnings, farcall

        LOG, LAST, SETTINGS, CALLS = [], None, {"k": 2}, []
        def note(x): LOG.append(x)
        def rebind(x):
            global LAST
            LAST = x
        def run(callback, x=1):
            callback(x)
            return LOG, LAST
        def other(x):
            Probe()(x)
            return LOG[-1]
        def another(x):
            Probe()(-x)
            return LOG[-1]
        class Probe:
            def __call__(self, x): LOG.append(x)
        class Unit: pass
        Unit.METRE = Unit()
        class Body: pass
        BODIES = [Body(), Body()]
        def closures():
            n = 0
            def bump():
                nonlocal n
                n += 1
            return (lambda f: (f(), n)[1]), bump
        @dataclasses.dataclass
        class Row:
            a: int
            def scaled(self): return self.a * SETTINGS["k"]
        def counted(row):
            CALLS.append(1)
            return len(CALLS), row.scaled() + SETTINGS["k"]

        with farcall.Executor("local", workers=1, progress=False) as ex:
            for callback in (note, Probe(), LOG.append, functools.partial(list.append, LOG), lambda x: note(x)):
                assert ex.submit(run, callback).result() == ([1], None), callback
                assert list(ex.map(run, [callback] * 2, [3, 4])) == [([3], None), ([4], None)], callback
            assert ex.submit(run, callback=rebind, x=ex.submit(int, 5)).result() == ([], 5)
            assert list(ex.array(run, {"a": note}.values(), ex.submit(int, 5)).results()) == [([5], None)]
            assert list(ex.array(lambda x, f: run(f, x), range(2), f=note).results()) == [([0], None), ([1], None)]
            assert ex.submit(*closures()).result() == 1
            assert ex.submit(lambda unit: unit is Unit.METRE, Unit.METRE).result()
            assert list(ex.map(lambda body: BODIES.index(body), BODIES)) == [0, 1]
            assert ex.submit(lambda f: {note: "note"}[f], note).result() == "note"
            assert [ex.submit(f, x).result() for x in (1, 2) for f in (other, another)] == [1, -1, 2, -2]
            for Probe.version in (1, 2, 1):
                if Probe.version == 2:
                    assert ex.submit(run, Probe()).result() == ([1], None)
                assert Probe.version == 2 or ex.submit(getattr, Probe(), "version").result() == 1
            assert [ex.submit(counted, Row(1)).result() for _ in range(2)] == [(1, 4), (1, 4)]
            # What is in common only through `share` leaves the function with the worker.
            SETTINGS = farcall.share(SETTINGS)
            assert [ex.submit(counted, Row(1)).result() for _ in range(2)] == [(1, 4), (2, 4)]
            for buffersize in None, 1:
                logs = [log for log, _ in ex.map(run, iter([note, abs, note]), buffersize=buffersize)]
                assert logs == [[1], [], [1]]
            assert list(ex.array(run, [note] * 2, ex.array(int, "34")).results()) == [([3], None), ([4], None)]
            LOG += range(100_000)
            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("always")
                assert [len(ex.submit(run, note).result()[0]) for _ in range(2)] == [100_001] * 2
            assert len(seen) == 1 and "each task of run" in str(seen[0].message) and "share" in str(seen[0].message)
        """,
    )


def test_a_name_that_is_spelled_out_for_globals_travels_and_counts_in_the_journal(tmp_path):
    source = """
        import farcall

        def scaled():
            return 10 * globals().get("SCALE", 1), [name in globals() for name in ("SCALE", "OTHER")]

        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            assert ex.submit(scaled).result() == scaled()
            for SCALE in 2, 3:
                assert ex.submit(scaled).result() == scaled()
    """
    run_script(tmp_path, source)
    run_script(tmp_path, source.replace("2, 3", "4, 2"))


class Dice(random.Random):
    sides = 6


def test_a_subclass_of_random_keeps_its_attributes():
    dice = Dice(1)
    dice.sides = 20
    arrived = farcall.loads(farcall.dumps(dice))
    assert (arrived.sides, arrived.random()) == (20, dice.random())
