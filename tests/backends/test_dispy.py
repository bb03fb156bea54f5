"""The conformance suite on stock dispy nodes, and what is particular to them."""

import hashlib
import itertools
import os
import time

import pytest

import farcall

pytest.importorskip("dispy")

from farcall.backends.dispy import wire
from farcall.testing import Conformance

from support.dispy import SECRET, dispy_nodes
from support.processes import wait_until

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture(scope="module")
def nodes():
    with dispy_nodes(2) as started:
        yield started


@pytest.fixture(scope="module")
def backend(nodes):
    return nodes.url


@pytest.fixture(scope="module")
def executor_options():
    return {"secret": SECRET}


class TestConformance(Conformance):
    pass


def test_only_the_nodes_user_can_open_the_runs_folder(nodes):
    with farcall.Executor(nodes.url, secret=SECRET) as ex:
        assert ex.submit(lambda: os.stat(os.curdir).st_mode & 0o777).result() == 0o700


def test_children_stay_warm_and_close_what_they_hold(nodes, tmp_path):
    log = tmp_path / "log"

    def note(text):
        with open(log, "a") as file:
            file.write(f"{text}\n")
        return text

    thing = farcall.per_worker(note, "built", close=lambda _: note("closed"))
    with farcall.Executor(nodes[0].url, secret=SECRET) as ex:
        seen = {ex.submit(lambda text: (text.upper(), os.getpid()), thing).result(30) for _ in range(10)}
    assert len(seen) == 1
    assert log.read_text().split() == ["built", "closed"]


def test_a_large_argument_crosses_once_per_node(nodes, monkeypatch):
    sent = []
    send_file = wire.Computation.send_file

    def counting(computation, path, *rest):
        if os.path.getsize(path) > 1 << 20:
            sent.append(computation.node)
        return send_file(computation, path, *rest)

    def digest(data, _):
        time.sleep(0.1)
        return hashlib.sha256(data).digest()

    monkeypatch.setattr(wire.Computation, "send_file", counting)
    data = os.urandom(5_000_000)
    with farcall.Executor(nodes.url, secret=SECRET) as ex:
        futures = [ex.submit(digest, data, number) for number in range(12)]
        assert {future.result(30) for future in futures} == {hashlib.sha256(data).digest()}
    assert sorted(sent) == [(node.host, node.port) for node in nodes]


def test_results_leave_the_nodes_when_dropped_and_all_else_at_the_end(nodes):
    def large_files():
        return [path for node in nodes for path in node.files() if path.match("private/blobs/r*")]

    with farcall.Executor(nodes.url, secret=SECRET) as ex:
        made = ex.submit(os.urandom, 3 << 20)
        assert ex.submit(len, made).result(30) == len(made.result()) == 3 << 20
        assert large_files()
        del made
        wait_until(lambda: not large_files())
        ex.submit(lambda: open("litter", "w").close()).result(30)
    assert [node.files() for node in nodes] == [[], []]
    wait_until(lambda: all(node.is_clean() for node in nodes), 5)


def test_cpus_and_memory_are_honoured():
    def span(_):
        started = time.monotonic()
        time.sleep(0.3)
        return started, time.monotonic(), os.environ["OMP_NUM_THREADS"]

    def overlap(spans):
        return any(second[0] < first[1] for first, second in itertools.pairwise(spans))

    if os.cpu_count() < 2:
        pytest.skip("dispynode offers no more CPUs than the machine has")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with dispy_nodes(1, cpus=2, port=9801) as nodes, farcall.Executor(nodes.url, secret=SECRET) as ex:

        def spans(**resources):
            return sorted(ex.options(resources=resources).array(span, range(4)).results())

        wide = spans(CPU=2)
        assert not overlap(wide) and {threads for *_, threads in wide} == {"2"}
        assert not overlap(spans(memory=0.6 * memory))
        assert overlap(spans(memory=0.4 * memory))
        for impossible in {"CPU": 3}, {"memory": 2 * memory}, {"GPU": 1}, {"ssdGB": 1}:
            with pytest.raises(farcall.ResourceError):
                ex.options(resources=impossible).submit(abs, 1).result(30)


@pytest.mark.large
@pytest.mark.parametrize("repeat", range(10))
@pytest.mark.parametrize("job_each", [False, True], ids=["batched", "job-each"])
def test_two_thousand_tasks_complete_cleanly(nodes, caplog, repeat, job_each):
    def square(number):
        time.sleep(0.001)
        return number * number

    with farcall.Executor(nodes.url, secret=SECRET) as ex:
        if job_each:
            # No more in flight than there are CPUs, so that no two tasks share a job.
            results = []
            for start in range(0, 2000, 2):
                pair = [ex.submit(square, start), ex.submit(square, start + 1)]
                results += [future.result(60) for future in pair]
        else:
            results = [future.result(60) for future in [ex.submit(square, number) for number in range(2000)]]
    assert results == [number * number for number in range(2000)]
    assert not caplog.records
    wait_until(lambda: all(node.is_clean() for node in nodes))
    assert not [node for node in nodes if "Traceback" in node.log.read_text()]
