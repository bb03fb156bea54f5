"""Worker processes die or hang, on the local back end."""

import collections
import ctypes
import logging
import os
import re
import signal
import threading
import time

import pytest

import farcall
from farcall.system import event_log as events

from support.interruptions import Gate


@pytest.fixture(scope="module")
def ex(tmp_path_factory):
    with farcall.Executor("local", workers=2, journal=tmp_path_factory.mktemp("faults") / "run.farcall") as ex:
        yield ex


def test_killed_workers_cost_no_retries_and_are_logged(ex, tmp_path, caplog):
    gate = Gate(tmp_path)
    try:
        array = ex.array(gate.task, range(6))
        victims = {}
        for row, pid, _ in gate.entries(2):
            os.kill(victims.setdefault(row, pid), signal.SIGKILL)
        gate.entries(4)
    finally:
        gate.open()
    assert list(array.results(60)) == [i * i for i in range(6)]
    for row, pid in victims.items():
        assert re.search(rf"task\[{row}\] on \S+ \(pid {pid}\).*SIGKILL.*run again", caplog.text)


@pytest.mark.parametrize(
    ("end", "attempts", "words"),
    [(os.abort, 3, "SIGABRT"), (lambda: os._exit(7), 3, "status 7"), (lambda: os.kill(os.getpid(), 9), 5, "SIGKILL")],
)
def test_a_task_that_keeps_dying_is_given_up(ex, tmp_path, end, attempts, words):
    def die():
        with open(tmp_path / "starts", "a") as starts:
            starts.write("x")
        os.write(2, b"last words\n")
        end()

    with pytest.raises(farcall.WorkerLost, match=rf"(?s)die#\d+ .*\(pid \d+\).*{words}.*last words"):
        ex.options(retries=9).submit(die).result(60)
    assert (tmp_path / "starts").read_text() == "x" * attempts


@pytest.mark.parametrize("way", ["array", pytest.param("submit", marks=pytest.mark.slow)])
def test_many_bad_tasks_fail_alone(tmp_path, caplog, way):
    expected = {
        **dict.fromkeys([0, 150, 151, 299], farcall.WorkerLost),
        **dict.fromkeys([70, 152, 153], farcall.TaskTimeout),
        **dict.fromkeys([10, 154], farcall.PackError),
    }

    def task(x):
        if expected.get(x) is farcall.WorkerLost:
            ctypes.string_at(0)
        if expected.get(x) is farcall.TaskTimeout:
            ctypes.PyDLL(None).sleep(600)
        return (item for item in [threading.Lock()]) if x in expected else -x

    with farcall.Executor("local", workers=2, journal=tmp_path / "run.farcall") as ex:
        limited = ex.options(timeout=1)
        futures = limited.array(task, range(300)) if way == "array" else [limited.submit(task, x) for x in range(300)]
    assert {x: type(future.exception()) for x, future in enumerate(futures) if future.exception()} == expected
    good = {x: -x for x in range(300) if x not in expected}
    assert (
        {x: futures[x].result() for x in good} == good == dict(farcall.read_journal(tmp_path / "run.farcall")["task"])
    )
    levels = collections.Counter(record.levelname for record in caplog.records)
    assert levels == {"WARNING": 10}  # Of 15 events.


def test_a_flood_of_events_is_counted_and_not_logged(caplog, monkeypatch):
    log, now = events.EventLog(), time.monotonic()
    for number in range(1000):
        log.emit(logging.WARNING, "task %d was lost", number)
    log.emit(logging.WARNING, "another kind")
    monkeypatch.setattr(time, "monotonic", lambda: now + 60)
    log.emit(logging.WARNING, "task %d was lost", 1000)
    assert len(caplog.messages) == 12
    assert caplog.messages[-2:] == ["another kind", "task 1000 was lost (990 similar events were not logged)"]
