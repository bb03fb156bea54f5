import hashlib
import ipaddress
import os
import signal
import stat
import threading
import time
from pathlib import Path

import pytest

import farcall
from farcall.backends.ray.resources import instance_options, task_options
from farcall.testing import Conformance

from support.interruptions import Gate, is_running
from support.processes import run_python, wait_until

ray = pytest.importorskip("ray")
psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.engine

HAS_TOKENS = tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 52)


def first_executor():
    if HAS_TOKENS:
        return farcall.Executor("ray", workers=2, resources={"GPU": 2, "licence": 1})
    with pytest.raises(farcall.BackendError, match=r"call ray\.init\(\) yourself"):
        farcall.Executor("ray")
    ray.init(num_cpus=2, num_gpus=2, resources={"licence": 1}, include_dashboard=False)
    return farcall.Executor("ray")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """The nodes' scratch folder. The instance lives for as long as its first executor."""
    folder = tmp_path_factory.mktemp("scratch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FARCALL_SCRATCH", str(folder))
        patch.delenv("RAY_ADDRESS", raising=False)
        usual = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As under `nohup ... &`; the workers inherit it.
        try:
            first = first_executor()
        finally:
            signal.signal(signal.SIGINT, usual)
        with first:
            yield folder
        ray.shutdown()


@pytest.fixture
def ex(scratch):
    before = set(scratch.iterdir())
    with farcall.Executor("ray") as executor:
        yield executor
    assert set(scratch.iterdir()) == before


@pytest.fixture(scope="module")
def backend(scratch):
    return "ray"


class TestConformance(Conformance):
    pass


def stored_bytes():
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    return get_memory_info_reply(state).store_stats.object_store_bytes_used


def test_resources_take_rays_names():
    assert task_options({"CPU": 0.5, "GPU": 1.5, "memory": 4e9, "ssd": 1e-9, "unused": 0}) == {
        "num_cpus": 0.5,
        "num_gpus": 2,
        "memory": 4_000_000_000,
        "resources": {"ssd": 0.0001},
    }
    assert instance_options(2, {"CPU": 8, "memory": 1e9}) == {
        "num_cpus": 8,
        "_memory": 1_000_000_000,
        "resources": {"farcall_slot": 2},
    }


@pytest.mark.recent
def test_the_instance_listens_on_loopback_and_has_no_dashboard(ex):
    ex.submit(int).result()
    processes = [process for process in psutil.Process().children(recursive=True) if is_running(process.pid)]
    assert not [process for process in processes if "dashboard.py" in " ".join(process.cmdline())]
    sockets = [one for process in [psutil.Process(), *processes] for one in process.net_connections()]
    addresses = [ipaddress.ip_address(one.laddr.ip) for one in sockets if one.status == "LISTEN"]
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)


@pytest.mark.recent
@pytest.mark.slow
def test_the_instance_serves_nobody_who_lacks_its_token_and_its_files_are_private(ex):
    # This client has the user's usual token, which colleagues may share for a common cluster.
    source = "import ray, sys; ray.init(sys.argv[1]); print('let in')"
    done = run_python("-c", source, ray.get_runtime_context().gcs_address, check=False)
    assert not done.stdout and "AuthenticationError" in done.stderr
    assert "RAY_AUTH_TOKEN" not in os.environ
    folder = Path(ray._private.worker._global_node.get_temp_dir_path())
    assert stat.S_IMODE(folder.parent.stat().st_mode) == 0o700
    assert ex.submit(abs, -7).result() == 7


@pytest.mark.slow
def test_children_stay_warm_and_see_their_gpus(ex, tmp_path):
    def look(_):
        (tmp_path / os.environ["CUDA_VISIBLE_DEVICES"]).touch()
        while len(os.listdir(tmp_path)) < 2:
            time.sleep(0.02)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    assert sorted(ex.options(resources={"GPU": 1}).map(look, range(2), timeout=60)) == ["0", "1"]
    for request in {"CPU": 1}, {"GPU": 2, "CPU": 1.5, "licence": 0.5, "memory": "1 MB"}:
        assert len({ex.options(resources=request).submit(os.getpid).result() for _ in range(20)}) <= 2


def test_large_values_stay_in_the_store_until_nobody_needs_them(ex):
    wait_until(lambda: stored_bytes() < 1 << 20)
    made = ex.submit(lambda: os.urandom(20 << 20) * 2)
    assert ex.submit(lambda data: data[: 20 << 20] == data[20 << 20 :], made).result()
    assert stored_bytes() >= 40 << 20
    del made
    wait_until(lambda: stored_bytes() < 1 << 20)


def test_a_long_task_prints_while_it_runs_and_can_be_cancelled(ex, tmp_path, capsys):
    gate = Gate(tmp_path)
    task = gate.task
    array = ex.array(lambda i: (print("under way"), task(i)), range(1))
    ((_, child, host),) = gate.entries(1)
    wait_until(lambda: "under way" in capsys.readouterr().out)
    array.cancel()
    wait_until(lambda: not is_running(child))
    assert ex.submit(pow, 2, 5).result() == 32
    assert is_running(host)


def test_a_cancel_is_made_on_the_thread_that_ends_tasks(ex, tmp_path, monkeypatch):
    # From any other thread, a cancel that meets the task's end aborts the process.
    cancel, cancelled_on, ended_on = ray.cancel, [], []

    def noting(task, **options):
        cancelled_on.append(threading.get_native_id())
        task.future().add_done_callback(lambda _: ended_on.append(threading.get_native_id()))
        cancel(task, **options)

    monkeypatch.setattr(ray, "cancel", noting)
    gate = Gate(tmp_path)
    array = ex.array(gate.task, range(1))
    gate.entries(1)
    array.cancel()
    assert wait_until(lambda: ended_on) == cancelled_on


@pytest.mark.large
def test_one_argument_of_two_and_a_half_gigabytes(ex):
    data = os.urandom(2_500_003) * 1000
    assert ex.submit(lambda data: hashlib.sha1(data).digest(), data).result() == hashlib.sha1(data).digest()
