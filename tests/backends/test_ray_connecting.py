import socket
import time

import pytest

import farcall

from support.processes import run_script

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    "url",
    [
        "ray://",
        "ray://host",
        "ray://:1",
        "ray://host:port",
        "ray://host:70000",
        "ray://host:1/x",
        "ray://[:1",
    ],
)
def test_a_malformed_url_is_named(url):
    with pytest.raises(farcall.BackendError, match="malformed"):
        farcall.Executor(url)


def test_a_closed_port_is_named_at_once(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        monkeypatch.setenv("RAY_ADDRESS", address)
        for target in f"ray://{address}", "ray":
            with pytest.raises(farcall.BackendError, match=f"(?s)cannot reach Ray at .*{address}.*ray start"):
                farcall.Executor(target)
            with pytest.raises(farcall.BackendError, match="size a Ray instance that farcall starts"):
                farcall.Executor(target, workers=2)
    assert not ray.is_initialized()


def test_a_head_whose_forks_die_is_tried_again_and_then_explained(monkeypatch):
    failures = ["Starting Ray client server failed", "psutil.ZombieProcess", "Starting Ray client server failed"]

    def connect(*_, **__):
        raise ConnectionAbortedError(failures.pop())

    monkeypatch.setattr("ray.util.client.ray.connect", connect)
    with socket.create_server(("127.0.0.1", 0)) as head, pytest.raises(farcall.BackendError, match="GRPC_ENABLE_FORK"):
        farcall.Executor(f"ray://127.0.0.1:{head.getsockname()[1]}")
    assert not failures


def test_an_unknown_option_is_refused():
    with pytest.raises(TypeError, match="num_cpus"):
        farcall.Executor("ray", num_cpus=2)


@pytest.mark.slow
def test_a_port_that_is_not_rays_is_named_within_seconds():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        started = time.monotonic()
        with pytest.raises(farcall.BackendError, match="client port"):
            farcall.Executor(f"ray://127.0.0.1:{silent.getsockname()[1]}")
    assert time.monotonic() < started + 15
    assert not ray._private.client_mode_hook.is_client_mode_enabled


@pytest.mark.slow
def test_farcall_closes_only_what_it_started(tmp_path):
    run_script(
        tmp_path,
        """
        import signal, threading, farcall, psutil, pytest, ray

        made = []
        starter = threading.Thread(target=lambda: made.append(farcall.Executor("ray", workers=1)))
        starter.start()
        starter.join()
        with made[0] as ex:
            with farcall.Executor("ray") as second:
                assert second.submit(pow, 2, 3).result() == 8
            assert ex.submit(pow, 2, 4).result() == 16
            started = psutil.Process().children(recursive=True)
        assert not ray.is_initialized()
        _, alive = psutil.wait_procs(started, 20)
        assert not [process for process in alive if process.status() != "zombie"]

        ray.init(num_cpus=1, include_dashboard=False)
        with pytest.raises(farcall.BackendError, match="connected to"):
            farcall.Executor("ray", workers=2)
        with farcall.Executor("ray") as ex:
            assert ex.submit(pow, 2, 5).result() == 32
            with pytest.raises(farcall.ResourceError):
                ex.options(resources={"GPU": 1}).submit(int).result(30)
        assert ray.get(ray.remote(lambda: 7).remote()) == 7

        with farcall.Executor("ray", reconnect_timeout=1) as ex:
            ray.shutdown()
            with pytest.raises(farcall.BackendError):
                ex.submit(int).result(60)
        assert not ray.is_initialized()
        """,
    )


@pytest.mark.slow
def test_an_instance_starts_where_the_temporary_folder_is_long_and_leaves_no_folder(tmp_path):
    source = """
        import os, farcall, ray
        with farcall.Executor("ray", workers=1) as ex:
            assert ex.submit(abs, -1).result() == 1
            folder = os.path.dirname(ray._private.worker._global_node.get_temp_dir_path())
        assert not os.path.exists(folder)
    """
    run_script(tmp_path, source, env={"TMPDIR": str(tmp_path)})


def test_a_version_that_is_too_old_or_lacks_a_private_call_is_named(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(farcall.BackendError, match=r"2\.9\.3, which is too old.*2\.40"):
        patch.setattr(ray, "__version__", "2.9.3")
        farcall.Executor("ray")
    monkeypatch.delattr("ray.experimental.internal_kv._internal_kv_list")
    with pytest.raises(farcall.BackendError, match=r"lacks .*_internal_kv_list.*tested with Ray 2\.40 to"):
        farcall.Executor("ray")


def test_a_version_that_cannot_be_closed_to_other_users_is_not_started(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.51.1")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(farcall.BackendError, match=r"any user of this machine.*ray\[client\]>=2\.52"):
        farcall.Executor("ray")
    assert not ray.is_initialized()
