"""Ray nodes that are broken, frozen, drained, short of memory or yet to be started."""

import json
import os
import subprocess
import sys
import time

import pytest

import farcall

from support import ray
from support.interruptions import is_running
from support.processes import run_python, wait_until, write_script
from support.troubles import BROKEN, Counter, crashes_on_a_broken_node, frozen

engine = pytest.importorskip("ray")
psutil = pytest.importorskip("psutil")
pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture
def connect(monkeypatch):
    def executor(cluster):
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        return farcall.Executor("ray", progress=False)

    return executor


def test_a_broken_node_is_set_aside(tmp_path, connect, caplog):
    with ray.cluster(1) as cluster:
        cluster.add_node(1, env=BROKEN)
        with connect(cluster) as ex:
            assert list(ex.array(crashes_on_a_broken_node(tmp_path), range(60)).results(100)) == list(range(60))
    assert 0 < len(os.listdir(tmp_path)) < 30 and "is set aside" in caplog.text


def test_work_leaves_a_frozen_node_and_one_that_is_drained(tmp_path, connect, monkeypatch, caplog):
    monkeypatch.setattr("farcall.backends.ray.flights.SILENT_SECONDS", 8)
    with ray.cluster(0) as cluster:
        nodes, counter = [cluster.add_node(1)], Counter(tmp_path)
        with connect(cluster) as ex:
            future = ex.submit(counter.task)
            counter.process(1, steps=40)
            nodes.append(cluster.add_node(1))
            with frozen(*nodes[0].pids()):
                assert counter.process(2) in nodes[1].pids()
                assert "has been silent" in caplog.text
                nodes[0].kill()
            nodes.append(cluster.add_node(1))
            caplog.clear()
            (node,) = [node["NodeID"] for node in engine.nodes() if node["NodeManagerAddress"] == "127.0.0.4"]
            drain = ["drain-node", f"--address={cluster.address}", f"--node-id={node}", "--reason-message=spot"]
            drain += ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--deadline-remaining-seconds=30"]
            subprocess.run([sys.executable, "-m", "ray.scripts.scripts", *drain], check=True)
            assert counter.process(3) in nodes[2].pids()
            counter.finish(future)
    assert "task#0" not in caplog.text


def test_the_autoscaler_sees_the_backlog(tmp_path, connect):
    provider = {"type": "fake_multinode", "use_node_id_as_ip": True, "disable_node_updaters": True}
    config = {"cluster_name": "fake", "max_workers": 2, "head_node_type": "ray.head.default", "auth": {}}
    config |= {"provider": provider | {"disable_launch_config_check": True}, "file_mounts": {}}
    config |= {"upscaling_speed": 1.0, "idle_timeout_minutes": 1, "cluster_synced_files": []}
    config |= {f"{kind}_commands": [] for kind in ("worker_setup", "worker_start_ray", "head_start_ray")}
    config["available_node_types"] = {
        "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
        "worker": {"resources": {"CPU": 2, "object_store_memory": 100 << 20}, "node_config": {}, "max_workers": 2},
    }
    (path := tmp_path / "cluster.json").write_text(json.dumps(config))
    env = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_enable_autoscaler_v2": "0"}
    # The fake provider's nodes look for the head on its usual port.
    with ray.cluster(1, more=[f"--autoscaling-config={path}"], env=env, port=6379) as cluster, connect(cluster) as ex:
        began, futures = time.monotonic(), [ex.submit(time.sleep, 3) for _ in range(100)]
        try:
            wait_until(lambda: sum(node["Alive"] for node in engine.nodes()) == 3, 60)
        finally:
            farcall.cancel(ex)
        print(f"three nodes after {time.monotonic() - began:.0f} s")
    assert sum(future.cancelled() for future in futures) > 70


def test_executors_within_tasks_that_hold_every_cpu_finish(tmp_path):
    script = """
        import farcall, ray

        @ray.remote
        def parent(n):
            with farcall.Executor("ray") as ex:
                return sum(ex.map(lambda k: k * n, range(200))) + ex.submit(abs, -1).result()

        ray.init("local", num_cpus=2, include_dashboard=False)
        print(ray.get([parent.remote(n) for n in range(3)], timeout=100))
    """
    assert run_python(write_script(tmp_path, script)).stdout.splitlines()[-1] == "[1, 19901, 39801]"


def test_a_child_does_not_outlast_its_turn_on_a_gpu(monkeypatch):
    # Or Ray itself would end either child, with its worker, after a second.
    monkeypatch.setenv("RAY_kill_idle_workers_interval_ms", "0")
    with farcall.Executor("ray", workers=1, resources={"GPU": 1}) as ex:
        plain, with_gpu = ex.submit(os.getpid).result(), ex.options(resources={"GPU": 1}).submit(os.getpid).result()
        wait_until(lambda: not is_running(with_gpu), 2)
        assert is_running(plain)


@pytest.mark.large
def test_only_the_large_task_suffers_for_its_memory(connect, caplog):
    """Ray watches the whole machine's memory, so nothing else may run beside this."""

    def hold(gigabytes):
        held = [b"x" * 100_000_000 for _ in range(int(gigabytes * 10)) if not time.sleep(0.05)]
        time.sleep(6)
        return len(held)

    with ray.cluster(4):
        memory = psutil.virtual_memory()
        limit = (memory.total - memory.available + 2e9) / memory.total
    env = {"RAY_memory_usage_threshold": str(limit), "RAY_min_memory_free_bytes": "-1"}
    with ray.cluster(4, more=["--memory=2000000000"], env=env) as cluster, connect(cluster) as ex:
        large = ex.options(name="large").submit(hold, 4)
        small = ex.options(name="small").array(lambda _: hold(0), range(3))
        assert list(small.results(150)) == [0, 0, 0]
        assert "ran out of memory" in str(large.exception(150))
    assert not [line for line in caplog.messages if line.startswith("small") and "now ask for" in line]
