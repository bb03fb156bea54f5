import json
import re

import pytest

import farcall

from support.processes import ROOT, run_python, run_script, write_script

TRAVELLERS = ROOT / "tests/support/travellers.py"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return json.loads(run_python(TRAVELLERS, cwd=tmp_path_factory.mktemp("travellers")).stdout)


@pytest.mark.parametrize("case", re.findall(r"^def (case_\w+)", TRAVELLERS.read_text(), re.M))
def test_the_copy_behaves_as_the_original(outcomes, case):
    assert outcomes["there"].get(case) == outcomes["here"][case]


def test_a_class_or_sentinel_that_comes_home_is_left_as_it_is(tmp_path):
    run_script(
        tmp_path,
        """
        import subprocess, sys, farcall

        class Model:
            rate = 1
            def scaled(self):
                return FACTOR

        class _Missing: pass
        FACTOR, UNSET, MISSING = 2, object(), _Missing()
        echo = "import sys, farcall as f; sys.stdout.buffer.write(f.dumps(f.loads(sys.stdin.buffer.read())))"
        sent = farcall.dumps((Model(), UNSET, MISSING))
        FACTOR, Model.rate = 3, 5
        back = subprocess.check_output([sys.executable, "-c", echo], input=sent)
        model, unset, missing = farcall.loads(back)
        assert (type(model), model.rate, model.scaled(), unset, missing) == (Model, 5, 3, UNSET, MISSING)
        """,
    )


def test_a_newer_state_of_a_class_replaces_the_older_on_a_worker(tmp_path):
    class Model:
        rate, dropped = 1, True

    unset = object()
    (tmp_path / "old").write_bytes(farcall.dumps((Model, unset)))
    Model.rate = 2
    del Model.dropped
    (tmp_path / "new").write_bytes(farcall.dumps((Model, unset)))
    run_script(
        tmp_path,
        """
        import farcall
        old, new = (farcall.loads(open(name, "rb").read()) for name in ("old", "new"))
        assert old == new and old[0].rate == 2 and not hasattr(old[0], "dropped")
        """,
    )


def test_deep_chains_travel_whatever_the_recursion_limit(tmp_path):
    run_script(
        tmp_path,
        """
        import sys, farcall

        class Link:
            def __init__(self, following):
                self.following = following

        head = None
        for _ in range(100_000):
            head = Link(head)
        sys.setrecursionlimit(10**6)
        head, length = farcall.loads(farcall.dumps(head)), 0
        while head:
            head, length = head.following, length + 1
        assert (length, sys.getrecursionlimit()) == (100_000, 10**6)
        """,
    )


def test_a_registered_rule_covers_subclasses_and_outranks_their_own():
    class Handle:
        def __reduce__(self):
            return str, ("own",)

    class Special(Handle):
        pass

    assert farcall.loads(farcall.dumps(Special())) == "own"
    farcall.register(Handle, lambda handle: (str, (type(handle).__name__,)))
    assert farcall.loads(farcall.dumps(Special())) == "Special"
    with pytest.raises(TypeError, match="cls must be a class"):
        farcall.register(Handle(), str)


def test_a_module_registered_by_value_needs_no_import(tmp_path):
    (tmp_path / "private.py").write_text(
        "import functools\nUNSET = object()\n@functools.cache\ndef f(x=UNSET): return x is UNSET"
    )
    run_script(
        tmp_path,
        """
        import os, subprocess, sys, cloudpickle, farcall, private
        cloudpickle.register_pickle_by_value(private)
        data = farcall.dumps(private.f)
        os.remove("private.py")
        code = "import pickle, sys; assert pickle.load(sys.stdin.buffer)()"
        subprocess.run([sys.executable, "-c", code], input=data, check=True)
        """,
    )


def test_array_subclasses_keep_their_attributes(tmp_path):
    np = pytest.importorskip("numpy")

    class Lengths(np.ndarray):
        pass

    lengths = np.arange(6).reshape(2, 3).T.view(Lengths)
    lengths.unit = "km"
    masked = np.ma.array([1, 2], mask=[0, 1], hard_mask=True, fill_value=9)
    np.arange(3, dtype="u1").tofile(tmp_path / "cells")
    mapped = np.memmap(tmp_path / "cells", mode="r")
    copies = farcall.loads(farcall.dumps([lengths, masked, mapped, np.ma.masked, np.add]))
    assert (type(copies[0]), copies[0].unit, copies[0].tolist()) == (Lengths, "km", lengths.tolist())
    assert (copies[1].hardmask, copies[1].filled().tolist()) == (True, [1, 9])
    assert copies[2].tolist() == [0, 1, 2]
    assert copies[3] is np.ma.masked and copies[4] is np.add
    with pytest.raises(farcall.PackError, match="writable map"):
        farcall.dumps(np.memmap(tmp_path / "cells", mode="r+")[1:])


def test_hdf5_objects_travel_only_when_read_only(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["site/depths"] = [1, 2]
        file["site"].attrs["unit"] = "m"
        with pytest.raises(farcall.PackError, match="open for writing"):
            farcall.dumps(file["site"])
    with h5py.File(tmp_path / "a.h5") as file:
        data = farcall.dumps((file, file["site"], file["site/depths"], file["site"].attrs))
    whole, group, depths, attributes = farcall.loads(data)
    assert (list(whole), list(group), depths[1], attributes["unit"]) == (["site"], ["depths"], 2, "m")
    (tmp_path / "a.h5").unlink()
    with pytest.raises(farcall.UnpackError, match=r"a\.h5"):
        farcall.loads(data)


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_the_receiver_must_have_the_same_file(tmp_path, monkeypatch, size):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").write_bytes(b"a" * size)
    with open("data", "rb") as file:
        monkeypatch.chdir("/")
        data = farcall.dumps(file)
    with farcall.loads(data) as copy:
        assert copy.read(1) == b"a"
    (tmp_path / "other").write_bytes(b"a" * (size // 2) + b"b" + b"a" * (size // 2 - 1))
    (tmp_path / "other").replace(tmp_path / "data")
    with pytest.raises(farcall.UnpackError, match=r"data on .*pid.* differs"):
        farcall.loads(data)


def test_under_install_a_copied_lock_or_queue_warns_once_for_each_kind(tmp_path):
    run_script(
        tmp_path,
        """
        import pickle, queue, threading, warnings, cloudpickle, farcall
        farcall.install()
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for make in (queue.Queue, queue.LifoQueue, threading.Event, threading.Lock, threading.RLock):
                assert type(pickle.loads(cloudpickle.dumps(make()))) is type(make())
        kinds = [str(warning.message).split(":")[0].split()[-1] for warning in seen]
        assert kinds == ["queue", "threading.Event", "lock"], seen
        """,
    )


def test_a_vectorized_function_travels_after_its_first_call():
    np = pytest.importorskip("numpy")
    double, total = np.vectorize(lambda x: 2 * x, otypes=[int]), np.frompyfunc(lambda a, b: a + b, 2, 1, identity=7)
    double([1])
    double, total = farcall.loads(farcall.dumps((double, total)))
    assert (double([2]).tolist(), total(1, 2), total.identity) == ([4], 3, 7)


def test_own_rules_and_imported_class_hooks_work_both_ways(tmp_path):
    write_script(
        tmp_path,
        """
        class Plugin:
            def __init_subclass__(cls, *, key):
                cls.key = key + cls.suffix
        class Feed:
            def __init__(self, n):
                self.n, self.items = n, (i for i in range(n))
        """,
        "feeds.py",
    )
    run_script(
        tmp_path,
        """
        import copyreg, farcall, feeds

        class Mine(feeds.Plugin, key="a"):
            suffix = "b"
            __init__ = feeds.Feed.__init__

        farcall.register(feeds.Feed, lambda feed: (feeds.Feed, (feed.n,)))
        copyreg.pickle(Mine, lambda mine: (Mine, (mine.n,)))
        with farcall.Executor("local", workers=1, progress=False) as ex:
            assert list(ex.submit(feeds.Feed, 2).result().items) == [0, 1]
            Mine.key = "edited"
            mine = ex.submit(Mine, 1).result()
            assert (type(mine), list(mine.items), ex.submit(lambda: Mine.key).result()) == (Mine, [0], "edited")
        """,
    )


def test_curried_functions_of_a_script_and_of_its_modules(tmp_path):
    write_script(tmp_path, "import toolz\n\n@toolz.curry\ndef scale(by, x):\n    return by * x\n", "steps.py")
    run_script(
        tmp_path,
        """
        import farcall, steps, toolz

        @toolz.curry
        def power(base, n):
            return base * power(base)(n - 1) if n else 1

        with farcall.Executor("local", workers=1, progress=False) as ex:
            assert ex.submit(power, 2, 5).result() == 32
            assert list(ex.map(power(3), [1, 2])) == [3, 9]
            assert ex.submit(toolz.pipe, 2, steps.scale(2), power(2)).result() == 16
        """,
    )


def test_arrays_keep_their_byte_order_and_stay_read_only(tmp_path):
    pytest.importorskip("numpy")
    run_script(
        tmp_path,
        """
        import itertools, numpy as np, farcall

        class Tagged(np.ndarray):
            pass

        def describe(a):
            return type(a).__name__, a.dtype.str, a.shape, a.tobytes(), a.flags.writeable, getattr(a, "unit", None)

        arrays = []
        for dtype, size, cls, writable in itertools.product(
            [">i4", "<f8", ">M8[s]", ">U9", [("a", ">i2"), ("b", "<f4")]], [6, 60_000], [np.ndarray, Tagged], [1, 0]
        ):
            whole = np.arange(size).astype(dtype).reshape(3, -1).view(cls)
            for array in whole[:], whole.T, whole[:, ::2], whole[1, 1, ...]:
                array.flags.writeable = writable
                if cls is Tagged:
                    array.unit = "m"
                arrays.append(array)
        np.arange(9, dtype=">i2").tofile("cells")
        arrays.append(np.memmap("cells", ">i2", "r"))
        expected = list(map(describe, arrays))
        with farcall.Executor("local", workers=1, journal="run.farcall", progress=False) as ex:
            assert list(ex.map(describe, arrays)) == expected
            assert [describe(ex.submit(lambda a: a, array).result()) for array in arrays] == expected
        """,
    )
