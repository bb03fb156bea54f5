"""Programs that know nothing of farcall but the one line."""

import os

import pytest

from support.processes import ROOT, run_python, run_script, write_script

pytestmark = pytest.mark.slow

HANDLES = """
import ctypes

class Signal(ctypes.Structure):
    _fields_ = [("length", ctypes.c_int), ("samples", ctypes.POINTER(ctypes.c_int))]

@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
def double(x):
    return 2 * x

def make():
    return ctypes.CDLL("libc.so.6").abs, Signal(2, (ctypes.c_int * 2)(3, 4)), double

def use(handles):
    absolute, signal, callback = handles
    return absolute(-1) + sum(signal.samples[: signal.length]) + callback(10)
"""

HUBER = """
import ctypes, numba
from numba.extending import get_cython_function_address

def pointer():
    address = get_cython_function_address("scipy.special.cython_special", "huber")
    return ctypes.CFUNCTYPE(*[ctypes.c_double] * 3)(address)

c_huber = pointer()

@numba.njit
def huber(delta, residual):
    return c_huber(delta, residual)
"""


def printed(folder, source, *args):
    return run_script(folder, source, *args).stdout.split()


def test_imports_no_library_and_is_idempotent(tmp_path):
    script = """
        import sys, cloudpickle, farcall
        farcall.install()
        hooks = cloudpickle.Pickler.reducer_override, list(sys.meta_path)
        farcall.install()
        assert hooks == (cloudpickle.Pickler.reducer_override, sys.meta_path)
        print(*set("numpy numba scipy cffi dask distributed ray joblib h5py".split()) & set(sys.modules))
    """
    assert printed(tmp_path, script) == []


def test_takes_only_a_dask_client(tmp_path):
    failed = run_script(tmp_path, "import farcall; farcall.install('dask')", check=False)
    assert "TypeError: client must be a dask.distributed.Client or None, not str" in failed.stderr


def test_what_pickled_or_copied_before_is_unchanged(tmp_path):
    pytest.importorskip("numpy")
    script = """
        import copy, ctypes, pickle, cloudpickle, numpy, farcall
        from ctypes.wintypes import POINT
        class Own(ctypes.Structure):
            _fields_ = [("p", ctypes.c_void_p)]
            def __reduce__(self):
                return int, (7,)
        things = [ctypes.c_int(3), POINT(1, 2), POINT, ctypes.c_double, Own(1)]
        things += numpy.add, numpy.ones(2), KeyError(1)
        def pickles():
            return [way.dumps(things, protocol) for way in (pickle, cloudpickle) for protocol in (0, 2, 5)]
        before = pickles()
        farcall.install()
        assert pickles() == before
        library = ctypes.CDLL(None)
        for duplicate in copy.copy, copy.deepcopy:
            assert duplicate(things[1]).y == 2 and duplicate(Own(1)) == 7
            assert duplicate(numpy.add) is numpy.add
            assert duplicate(library)._handle == library._handle
        block = (ctypes.c_int * 2)(1, 2)
        other, pointer = copy.deepcopy((block, ctypes.cast(block, ctypes.POINTER(ctypes.c_int))))
        pointer[0] = 9
        print(other[0], block[0])
    """
    assert printed(tmp_path, script) == ["9", "1"]


def test_numba_function_without_handles_is_left_to_numba(tmp_path):
    pytest.importorskip("numba")
    script = """
        import copy, pickle, cloudpickle, numba, farcall
        step = 1
        things = [numba.njit(lambda x: x + step), numba.vectorize(lambda x: x), numba.float64[:]]
        before = pickle.dumps(things), cloudpickle.dumps(things)
        farcall.install()
        print(before == (pickle.dumps(things), cloudpickle.dumps(things)))
        print(copy.deepcopy(things[0]) is things[0])
    """
    assert printed(tmp_path, script) == ["True", "True"]


def test_registered_rules_and_paths_in_errors(tmp_path):
    script = """
        import ctypes, pickle, cloudpickle, farcall
        class Early: pass
        class Late: pass
        farcall.register(Early, lambda _: (int, (1,)))
        farcall.install()
        farcall.register(Late, lambda _: (int, (2,)))
        print(*pickle.loads(pickle.dumps([Early(), Late()])))
        state = ctypes.c_void_p(0xDEAD0000)
        try:
            cloudpickle.dumps(lambda: state)
        except farcall.PackError as error:
            print(error.path)
    """
    assert printed(tmp_path, script) == ["1", "2", "<lambda>", "→", "global", "state"]


@pytest.mark.parametrize("order", ["before", "after"])
def test_plain_pickle_before_or_after_the_imports(tmp_path, order):
    for module in "cffi", "numba", "scipy":
        pytest.importorskip(module)
    send = f"""
import pathlib, pickle, sys, farcall
if sys.argv[1] == "before":
    farcall.install()
import cffi, scipy
{HUBER}
ffi = cffi.FFI()
ffi.cdef("int abs(int);")
libc = ffi.dlopen(None)
cfunc = numba.cfunc("float64(float64)")(lambda x: x + 1)
farcall.install()
sent = huber, libc, ffi.new("int[]", [-5]), cfunc, scipy.LowLevelCallable(c_huber), ctypes.c_int * 2
pathlib.Path("payload").write_bytes(pickle.dumps(sent))
"""
    load = """
        import pathlib, pickle
        huber, libc, numbers, cfunc, wrapped, pair = pickle.loads(pathlib.Path("payload").read_bytes())
        print(huber(1.0, 4.0), libc.abs(numbers[0]), cfunc.ctypes(1), wrapped.function(1, 4), len(pair()))
    """
    assert run_script(tmp_path, send, order).stderr == ""
    assert printed(tmp_path, load) == ["3.5", "5", "2.0", "3.5", "2"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing(tmp_path, method):
    script = f"""{HANDLES}
def write(shared, lock, pipe):
    with lock:
        shared[0] = 6
    pipe.send(ctypes.pointer((ctypes.c_int * 2)(8, 9)))

if __name__ == "__main__":
    import multiprocessing, farcall
    farcall.install()
    context = multiprocessing.get_context("{method}")
    with context.Pool(1) as pool:
        print(use(pool.apply(make)), pool.apply(use, [make()]))
    shared, (here, there) = context.RawArray("i", 2), context.Pipe()
    lock = context.Lock()
    child = context.Process(target=write, args=(shared, lock, there))
    child.start()
    child.join()
    print(shared[0], here.poll() and here.recv()[0][1])
"""
    assert printed(tmp_path, script) == ["28", "28", "6", "9"]


def test_joblib(tmp_path):
    pytest.importorskip("joblib")
    script = f"""{HANDLES}
import farcall
farcall.install()
from joblib import Parallel, delayed
made, = Parallel(2)([delayed(make)()])
print(use(made), isinstance(made[1], Signal), *Parallel(2)([delayed(use)(make())]))
"""
    assert printed(tmp_path, script) == ["28", "True", "28"]


@pytest.mark.engine
def test_dask_example():
    pytest.importorskip("distributed")
    lines = run_python(ROOT / "examples" / "dask_huber.py").stdout.splitlines()
    assert lines == ["submit: 3.5", "run: 3.5", "returned pointer: 3.5"]


@pytest.mark.engine
def test_dask_cluster_that_is_older_than_install_and_lacks_the_module(tmp_path):
    pytest.importorskip("distributed")
    write_script(tmp_path / "private", HUBER, "losses.py")
    script = """
        def make():
            import ctypes
            return ctypes.CDLL("libc.so.6").abs

        if __name__ == "__main__":
            import sys, farcall
            from distributed import Client
            with Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
                sys.path.append("private")
                from losses import huber
                farcall.install()
                print(client.submit(make).result()(-2))
                print(client.submit(huber, 1.0, 4.0).result(), *client.run(huber, 1.0, 4.0).values())
    """
    assert printed(tmp_path, script) == ["2", "3.5", "3.5"]


@pytest.mark.engine
def test_dask_scheduler_and_future_workers_that_lack_farcall(tmp_path):
    distributed = pytest.importorskip("distributed")
    # Without `site` an editable install is not found, and the broken package in image/ hides any other.
    packages = os.path.dirname(os.path.dirname(distributed.__file__))
    write_script(tmp_path / "image" / "farcall", "raise ImportError('not the right farcall')", "__init__.py")
    script = f"""{HANDLES}
import os, subprocess, sys, farcall
from distributed import Client

def start(*args):
    env = dict(os.environ, PYTHONPATH="image:{packages}", TMPDIR=os.getcwd())
    command = [sys.executable, "-S", "-m", "dask", *args, "--host", "127.0.0.1", "--no-dashboard"]
    return subprocess.Popen([*command, "--scheduler-file", "scheduler.json"], env=env, stdout=sys.stderr)

processes = [start("scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0")]
try:
    with Client(scheduler_file="scheduler.json") as client:
        farcall.install(client)
        processes.append(start("worker", "--no-nanny"))
        print(use(client.submit(make).result()), client.submit(use, make()).result())
        print(client.submit(lambda: sys.modules["farcall"].__file__.startswith(os.getcwd())).result())
finally:
    for process in processes:
        process.kill()
"""
    assert printed(tmp_path, script) == ["28", "28", "True"]


@pytest.mark.engine
def test_ray_tasks_and_actors(tmp_path):
    pytest.importorskip("ray")
    script = f"""{HANDLES}{HUBER}
import ray, farcall
ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
farcall.install()

def fresh():
    return ctypes.CDLL("libc.so.6").abs

@ray.remote(num_cpus=0)
class Maker:
    def make(self):
        return fresh()

maker = Maker.remote()
print(ray.get(ray.remote(fresh).remote())(-2), ray.get(maker.make.remote())(-3))
print(ray.get(ray.remote(use).remote(ray.put(make()))), use(ray.get(ray.remote(make).remote())))
print(ray.get(ray.remote(lambda: huber(1.0, 4.0)).remote()))
"""
    assert printed(tmp_path, script) == ["2", "3", "28", "28", "3.5"]
