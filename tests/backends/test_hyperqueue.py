import contextlib
import hashlib
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

import farcall
from farcall.backends import BatchLost
from farcall.backends.common.spool.client import Spool
from farcall.backends.hyperqueue import binding
from farcall.backends.hyperqueue.resources import amounts
from farcall.testing import Conformance

from support import hyperqueue
from support.dask import python_without_farcall

pytest.importorskip("hyperqueue")
pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def cluster():
    with hyperqueue.cluster() as started:
        yield started


@pytest.fixture(scope="module")
def backend(cluster):
    return cluster.url


class TestConformance(Conformance):
    pass


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hq", "malformed"),
        ("hq://", "malformed"),
        ("hq://relative/folder", "malformed"),
        ("hq://{}/absent", "absent does not exist"),
        ("hq://{}", "No running instance"),
    ],
)
def test_a_bad_url_names_its_cause(url, cause, tmp_path):
    with pytest.raises(farcall.BackendError, match=cause):
        farcall.Executor(url.format(tmp_path))
    assert not list(tmp_path.iterdir())


def test_bad_options_are_refused(cluster, tmp_path):
    (tmp_path / "file").touch()
    for options, error, text in [
        ({"workers": 2}, farcall.BackendError, "hq worker start"),
        ({"shared": "x"}, TypeError, "shared_folder"),
        ({"python": 3}, TypeError, "python must be"),
        ({"file_wait": -1}, ValueError, "file_wait"),
        ({"shared_folder": tmp_path / "file"}, farcall.BackendError, "cannot write"),
    ]:
        with pytest.raises(error, match=text):
            farcall.Executor(cluster.url, **options)
    assert not cluster.leftovers()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda access: access.update(version="v0.19.0"), "server has version 0.19.0"),
        (lambda access: access["client"].update(secret_key="0" * 64), "(?i)authenticat"),
    ],
)
def test_another_version_or_a_wrong_key_is_named(cluster, tmp_path, change, cause):
    access = json.loads((cluster.folder / "hq-current" / "access.json").read_text())
    change(access)
    (tmp_path / "001").mkdir()
    (tmp_path / "hq-current").symlink_to("001")
    (tmp_path / "001" / "access.json").write_text(json.dumps(access))
    with pytest.raises(farcall.BackendError, match=cause):
        farcall.Executor(f"hq://{tmp_path}")


def test_a_dead_server_is_named():
    with hyperqueue.cluster(workers=0) as dead:
        dead.kill(dead.server)
        with pytest.raises(farcall.BackendError, match="unreachable"):
            farcall.Executor(dead.url)


@pytest.mark.slow
def test_a_silent_server_gives_an_error_and_stalls_no_thread():
    ticks, done = [], threading.Event()

    def tick():
        while not done.wait(0.01):
            ticks.append(time.monotonic())

    with hyperqueue.cluster(workers=0) as silent:
        silent.server.send_signal(signal.SIGSTOP)
        threading.Thread(target=tick).start()
        try:
            with pytest.raises(farcall.BackendError, match="did not answer"):
                farcall.Executor(silent.url)
        finally:
            done.set()
    assert max(later - earlier for earlier, later in itertools.pairwise(ticks)) < 0.9


def test_requests_take_hyperqueues_names_and_never_round_to_nothing():
    request = {"CPU": 0.5, "GPU": 2, "memory": 4e9, "ssd": 1e-9, "unused": 0, "share": 0.07}
    expected = {"cpus": "0.5000", "gpus/nvidia": "2", "mem": "3815", "ssd": "0.0001", "share": "0.0700"}
    assert amounts(request) == expected
    assert amounts({"CPU": 0}) == {"cpus": "0.0001"}


def test_requests_reach_the_workers_and_unknown_ones_wait(cluster):
    with farcall.Executor(cluster.url) as ex:
        waiting = ex.options(resources={"GPU": 1, "licence": 1e-7}).array(int, range(1))
        half = ex.options(resources={"CPU": 0.5}).submit(os.getenv, "HQ_RESOURCE_REQUEST_cpus")
        assert half.result().split()[0] == "0.5"
        assert not waiting[0].done()
        waiting.cancel()
    assert not cluster.leftovers()


def test_workers_need_no_farcall_and_use_the_given_folder(cluster, tmp_path):
    python = python_without_farcall(tmp_path / "env")
    shared = tmp_path / "a shared 'folder'"
    with farcall.Executor(cluster.url, python=["env", "PYTHONPATH=", python], shared_folder=shared) as ex:
        where = ex.submit(lambda: (sys.executable, sys.modules["farcall"].__file__, os.getcwd()))
        executable, runtime, cwd = where.result()
        assert (executable, cwd) == (str(python), os.getcwd())
        assert runtime.startswith(str(shared))
        assert list(shared.glob("*/runtime/farcall/worker/child/__pycache__/main.*"))
        assert not cluster.leftovers()
    assert not list(shared.iterdir())


def test_a_missing_or_different_interpreter_is_named(cluster, tmp_path):
    other, pretend = tmp_path / "python", "import sys; sys.version_info = 3, 9\n"
    other.write_text(f'#!/bin/sh\nshift; code=$1; shift\nexec {sys.executable} -c "{pretend}$code" "$@"\n')
    other.chmod(0o700)
    for python, cause in (tmp_path / "absent", "has no .*absent"), (other, "runs Python 3.9"):
        with farcall.Executor(cluster.url, python=python) as ex, pytest.raises(farcall.BackendError, match=cause):
            ex.submit(int).result(30)


def test_workers_that_cannot_see_the_folder_say_so(tmp_path):
    hide = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs none {tmp_path} && exec "$@"', "sh"]
    with hyperqueue.cluster(workers=0) as blind:
        blind.add_worker(prefix=hide)
        with farcall.Executor(blind.url, shared_folder=tmp_path, file_wait=1) as ex:
            error = ex.submit(int).exception(30)
    assert isinstance(error, farcall.BackendError)
    assert f"cannot see the shared folder {tmp_path}" in str(error)


@pytest.mark.slow
def test_files_that_show_late_are_waited_for(tmp_path):
    """The worker sees another folder, to which each file is copied late; and likewise on the way back."""
    near, far = tmp_path / "near", tmp_path / "far"
    near.mkdir()
    far.mkdir()
    seen, stop = {}, threading.Event()

    def files(source):
        return [path for part in ("blobs", "orders", "replies") for path in source.glob(f"*/{part}/*")]

    def lag():
        while not stop.wait(0.02):
            for source, target in (near, far), (far, near):
                for path in sorted(source.glob("*/*")) + sorted(files(source)):
                    name = path.relative_to(source)
                    due = seen.setdefault(name, time.monotonic() + (0.8 if "blobs" in name.parts[1:-1] else 0.4))
                    if due and time.monotonic() > due and path.suffix != ".part" and path.exists():
                        seen[name] = None
                        with contextlib.suppress(FileNotFoundError):  # Its owner may remove it meanwhile.
                            draft = tmp_path / "draft"
                            (shutil.copytree if path.name == "runtime" else _copy_entry)(path, draft)
                            (target / name).parent.mkdir(0o700, parents=True, exist_ok=True)
                            draft.rename(target / name)

    swap = ["unshare", "-rm", "sh", "-c", f'mount --bind {far} {near} && exec "$@"', "sh"]
    copier = threading.Thread(target=lag)
    copier.start()
    try:
        with hyperqueue.cluster(workers=0) as late:
            late.add_worker(prefix=swap)
            with farcall.Executor(late.url, shared_folder=near) as ex:
                data = os.urandom(3 << 20)
                runs = tmp_path / "runs"
                future = ex.submit(lambda data: (os.system(f"echo >> {runs}"), data[::-1])[1], data)
                assert future.result(60) == data[::-1]
                assert runs.read_text() == "\n"
    finally:
        stop.set()
        copier.join()


def _copy_entry(source, target):
    target.mkdir() if source.is_dir() else shutil.copyfile(source, target)


def test_a_long_answer_is_whole_though_the_connection_was_stopped_in_the_middle(tmp_path):
    call, command = "x" * 1_000_000, [sys.executable, "-P", binding.__file__, tmp_path / "run", json.dumps(sys.path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print(json.dumps([call]), file=process.stdin, flush=True)
        assert select.select([process.stdout], [], [], 30)[0]
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        process.send_signal(signal.SIGCONT)
        assert call in json.loads(process.communicate()[0])[1]


def test_a_result_that_never_shows_counts_as_lost(tmp_path):
    folder = Spool(tmp_path / "run", file_wait=0.05)
    folder.create()
    with pytest.raises(BatchLost) as caught:
        folder.fetch("absent", tmp_path / "copy")
    assert caught.value.missing == ["absent"]


@pytest.mark.slow
def test_a_task_takes_further_batches_only_with_the_same_request(cluster):
    variable = "HQ_RESOURCE_REQUEST_cpus"

    def look(_):
        time.sleep(0.01)
        return os.environ["HQ_JOB_ID"], os.environ[variable].split()[0]

    with farcall.Executor(cluster.url) as ex:
        arrays = {
            cpus: ex.options(resources={"CPU": float(cpus)}, fresh=True).array(look, range(5)) for cpus in ("1", "0.75")
        }
        for cpus, array in arrays.items():
            jobs, requests = zip(*array.results(), strict=True)
            assert set(requests) == {cpus}
            assert len(set(jobs)) < len(jobs)


@pytest.mark.slow
def test_the_window_grows_to_fill_the_workers(tmp_path):
    def meet(number):
        (tmp_path / str(number)).touch()
        deadline = time.monotonic() + 30
        while len(os.listdir(tmp_path)) < 12 and time.monotonic() < deadline:
            time.sleep(0.1)
        return len(os.listdir(tmp_path))

    with hyperqueue.cluster(workers=1, cores=12) as wide, farcall.Executor(wide.url) as ex:
        assert list(ex.array(meet, range(12)).results()) == [12] * 12


@pytest.mark.large
def test_ten_thousand_submits_of_one_large_list(cluster):
    with farcall.Executor(cluster.url) as ex:
        futures = [ex.submit(lambda words, i: len(words) + i, ["hello"] * 10000, i) for i in range(10000)]
        assert [future.result() for future in futures] == list(range(10000, 20000))
    assert not cluster.leftovers()


@pytest.mark.large
def test_ten_thousand_submits_of_distinct_bytes(cluster):
    def digest(data):
        return hashlib.sha256(data).digest()

    with farcall.Executor(cluster.url) as ex:
        pairs = [(digest(data), ex.submit(digest, data)) for data in map(os.urandom, [20_000] * 10000)]
        assert all(future.result() == expected for expected, future in pairs)
    assert not cluster.leftovers()


@pytest.mark.large
def test_one_argument_of_300_megabytes(cluster):
    data = os.urandom(300_000_000)
    with farcall.Executor(cluster.url) as ex:
        assert ex.submit(lambda data: hashlib.sha256(data).digest(), data).result() == hashlib.sha256(data).digest()
    assert not cluster.leftovers()
