"""The spool without an engine: jobs are threads here, and a batch's payload says what its host does."""

import errno
import os
import random
import shutil
import threading
import time

import pytest

from farcall import BackendError
from farcall.backends import Batch, BatchLost
from farcall.backends.common.spool import bulletin, client, exchange, job, outbox, pace, peers
from farcall.backends.common.spool.client import Spool
from farcall.backends.common.spool.messages import FOLDERS, Offer
from farcall.protocol.batches import Fault, Report

from support.processes import wait_until

BIG = Report("short", 0, note="x" * (4 << 20)).encode()


class Host:
    def __init__(self, folder, name):
        self.name, self.stopped = name, threading.Event()

    def run(self, attempt, payload, env, report):
        report(BIG if payload == b"big" else Report(self.name, 0).encode())
        if payload == b"wait":
            self.stopped.wait(60)
            return Report(self.name, 0, fault=Fault("killed", 0, "")).encode(), []
        return Report(self.name, 0).encode(), []

    def cancel(self, attempt=None):
        self.stopped.set()

    close = cancel

    def limit_time(self, *_):
        pass


class Rig:
    def __init__(self, folder):
        self.spool = Spool(folder, 5)
        for name in FOLDERS:
            (folder / name).mkdir()
        self.spool.write_bulletin()
        self.exchange, self.reports, self.threads = exchange.Exchange(self.spool), [], []

    def submit(self, payload=b"", shape="a", seconds=0, avoid=(), cpus=1, doubted=None):
        batch = Batch(os.urandom(4).hex(), payload, {}, {"CPU": cpus}, self.reports.append)
        batch.avoid = avoid
        return self.exchange.submit(batch, shape, seconds, doubted=doubted)

    def start(self, name, shape="a", totals=None, left=None, idle=60):
        started = job.SpoolJob(str(self.spool.path), 5, name, Offer(name, shape, totals or {}, f"node of {name}"))
        if left:
            started.limit_time(left, left)
        self.threads.append(threading.Thread(target=started.serve, args=[idle]))
        self.threads[-1].start()
        return started

    def until(self, condition):
        wait_until(lambda: self.exchange.poll() or condition())

    def worker_of(self, future):
        self.until(future.done)
        return Report.decode(future.result().data).worker


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "Host", Host)
    monkeypatch.setattr(job, "_keep_bytecode", bool)
    made = Rig(tmp_path)
    yield made
    made.exchange.cancel_all()
    made.spool.stop_orders()
    made.until(lambda: not any(thread.is_alive() for thread in made.threads))


def test_a_job_passes_over_orders_that_are_not_for_it(rig):
    passed_over = [rig.submit(shape="b"), rig.submit(avoid=["short"]), rig.submit(seconds=200)]
    rig.start("short", left=100)
    assert rig.worker_of(rig.submit(b"big")) == "short"
    assert rig.reports == [BIG]
    rig.start("long", left=300)
    rig.start("other", shape="b")
    assert list(map(rig.worker_of, passed_over)) == ["other", "long", "long"]
    assert not os.listdir(rig.spool.path / "orders") + os.listdir(rig.spool.path / "running")


def test_a_job_stays_for_a_time_while_an_order_doubts_its_node(rig, monkeypatch):
    future = rig.submit(doubted="node of doubted")
    rig.start("doubted", idle=0)
    rig.start("other", shape="b", idle=1)
    doubted, other = rig.threads
    rig.until(lambda: not other.is_alive())
    assert doubted.is_alive()
    monkeypatch.setattr(job, "DOUBT_SECONDS", 0)
    rig.until(lambda: not doubted.is_alive())
    rig.start("sound")
    assert rig.worker_of(future) == "sound"


def test_a_job_runs_as_many_batches_as_fit(rig):
    for _ in range(3):
        rig.submit(b"wait", cpus=2)
    rig.start("wide", totals={"CPU": 5})
    rig.until(lambda: len(rig.reports) >= 2)
    assert [order.job for order in rig.exchange.orders()] == ["wide", "wide", None]


def test_a_silent_job_loses_its_batch_even_one_that_it_never_announced(rig, monkeypatch):
    future = rig.submit()
    (order,) = rig.exchange.orders()
    job.SpoolJob(str(rig.spool.path), 5, "7.1", Offer("", ""))._outbox.send("offer", ("node", "a", {}, ""), 100)
    (rig.spool.path / "orders" / order.key).rename(rig.spool.path / "running" / f"{order.key}@7.1")
    monkeypatch.setattr(peers, "FROZEN_SECONDS", 0.05)
    monkeypatch.setattr(peers, "BEAT_SECONDS", 0)
    rig.spool.file_wait = 0
    rig.until(future.done)
    assert (future.exception().worker, future.exception().blameless) == ("node", True)
    assert not os.listdir(rig.spool.path / "running")


def test_the_clients_own_pause_is_not_a_jobs_silence(rig):
    rig.start("alive")
    rig.until(lambda: rig.exchange.peers)
    rig.exchange._watch._counted_at = time.monotonic() - 3600
    rig.exchange.poll()
    assert not rig.exchange.peers["alive"].is_frozen


def test_what_a_signal_kills_is_left_for_the_adapter_to_explain(rig):
    future, started = rig.submit(b"wait"), rig.start("cancelled")
    rig.until(lambda: rig.reports)
    started._host.cancel()
    started.terminate(5)
    rig.until(lambda: rig.exchange.peers["cancelled"].ended == "signalled")
    assert not future.done()
    rig.exchange.job_ended("cancelled", BatchLost("pre-empted", planned=True))
    rig.until(future.done)
    assert future.exception().planned


def test_a_task_that_is_sent_again_waits_until_its_first_attempt_has_stopped(rig):
    rig.submit(b"wait")
    first = rig.start("first")
    rig.start("second", shape="b")
    rig.until(lambda: rig.reports)
    first._host.cancel, stop = bool, first._host.cancel
    rig.exchange.recall(rig.exchange.orders()[0].attempt)
    again = rig.submit(shape="b")
    rig.until(lambda: first._bulletin.latest.stopped)
    assert not os.listdir(rig.spool.path / "orders") and not again.done()
    stop()
    assert rig.worker_of(again) == "second"


def test_reports_do_not_pile_up_while_the_client_reads_none(rig, monkeypatch):
    monkeypatch.setattr(outbox, "_RETRYING_SECONDS", 0)
    sender, replies = outbox.Outbox(str(rig.spool.path), "7", pace.CallPace()), rig.spool.path / "replies"
    for _ in range(100):
        sender.report("0_0_0", BIG, is_urgent=True)
    assert 0 < sum(file.stat().st_size for file in replies.iterdir()) < 30e6
    received = 0
    for _ in range(20):
        received += len(list(rig.spool.take_messages()))
        sender.report("0_0_0", BIG, is_urgent=True)
    assert received >= 20 + 5
    list(rig.spool.take_messages())


@pytest.fixture
def drowsy(monkeypatch):
    """Jobs are quiet from the start, and their seconds are short."""
    for name in "_EAGER_WHEN_IDLE", "_EAGER_WHEN_BUSY":
        monkeypatch.setattr(pace, name, 0)
    for name in "_SECONDS_PER_CALL", "_LONGEST_BETWEEN_READINGS", "_SHORTEST_BETWEEN_LISTINGS":
        monkeypatch.setattr(pace, name, 0.02)


def counting(monkeypatch, name, when=lambda path: True, instead=None):
    """Gives the list of the paths of a function's calls. `instead` may answer in its place."""
    calls, real = [], getattr(os, name)

    def counted(path, *rest):
        if not when(str(path)):
            return real(path, *rest)
        calls.append(path)
        return (instead or real)(path, *rest)

    monkeypatch.setattr(os, name, counted)
    return calls


def test_a_quiet_job_lists_orders_only_for_news_and_again_if_the_listing_was_stale(rig, drowsy, monkeypatch):
    readings = counting(monkeypatch, "pread")
    listings = counting(monkeypatch, "listdir", lambda path: path.endswith("orders"))
    rig.start("quiet")
    rig.submit(shape="another")
    rig.until(lambda: len(readings) > 10)
    assert not listings
    stale = counting(monkeypatch, "listdir", lambda path: path.endswith("orders") and len(stale) < 2, lambda _: [])
    assert rig.worker_of(rig.submit()) == "quiet"
    assert (len(stale), len(listings)) == (2, 1)


def test_a_quiet_job_hears_of_a_note_a_cancellation_a_pulse_and_its_dismissal(rig, drowsy):
    rig.submit(b"wait")
    started, notes = rig.start("quiet"), []
    started.hear = notes.append
    rig.until(lambda: rig.reports)
    rig.spool.tell("quiet", {"leave": False})
    rig.until(lambda: notes)
    assert not started.has_heard_pulse and not started._host.stopped.is_set()
    bulletin.pulse(str(rig.spool.path))
    rig.exchange.cancel(rig.exchange.orders()[0].attempt)
    rig.until(lambda: started.has_heard_pulse and started._host.stopped.is_set())
    rig.spool.dismiss("quiet")
    rig.until(lambda: rig.exchange.peers["quiet"].ended == "signalled")
    assert notes == [{"leave": False}]


@pytest.mark.parametrize("is_told", [True, False])
def test_a_job_ends_when_its_folder_is_removed(rig, drowsy, monkeypatch, is_told):
    rig.submit(b"wait")
    rig.start("left behind")
    rig.until(lambda: rig.reports)
    if is_told:
        rig.spool.remove()
    else:
        monkeypatch.setattr(bulletin, "_REOPENING_SECONDS", 0)
        shutil.rmtree(rig.spool.path)
    wait_until(lambda: not rig.threads[0].is_alive())


def test_a_bulletin_that_is_half_written_is_ignored_and_a_large_one_arrives(tmp_path):
    writer, reader = bulletin.BulletinWriter(str(tmp_path)), bulletin.BulletinReader(str(tmp_path), bool)
    writer.stop("first")
    writer.write()
    reader.read()
    old = (tmp_path / "bulletin").read_bytes()
    for number in range(20_000):
        writer.stop(f"key {number}")
    writer.write()
    new = (tmp_path / "bulletin").read_bytes()
    (tmp_path / "bulletin").write_bytes(new[:30] + old[30:])
    reader.read()
    assert reader.latest.stopped == {"first"}
    (tmp_path / "bulletin").write_bytes(new)
    reader.read(), reader.read()
    assert len(reader.latest.stopped) == 20_001
    reader.close()


def test_many_jobs_do_not_all_race_for_the_same_orders(rig, monkeypatch):
    """Each job has the listing from before any took an order, as when a round wakes them all at once."""
    for _ in range(200):
        rig.submit(b"wait")
    jobs = [job.SpoolJob(str(rig.spool.path), 5, str(number), Offer("", "a")) for number in range(100)]
    for each in jobs:
        each._attend = lambda *_: None
        each._orders.refresh()
    monkeypatch.setattr(job, "random", random.Random(1))
    attempts = counting(monkeypatch, "rename")
    for each in jobs:
        each._take_what_fits()
    assert len(os.listdir(rig.spool.path / "running")) == 100
    assert len(attempts) < 300  # In order of age they would need 5,050.


@pytest.mark.parametrize("hidden", ["replies", ""])
def test_a_stale_listing_makes_no_job_look_frozen(rig, monkeypatch, hidden):
    monkeypatch.setattr(outbox, "BEAT_SECONDS", 0)
    monkeypatch.setattr(peers, "_LISTING_SECONDS", 0)
    future, started = rig.submit(b"wait"), rig.start("sound")
    rig.until(lambda: rig.reports and rig.exchange.peers["sound"].sign)
    peer = rig.exchange.peers["sound"]
    with monkeypatch.context() as patch:
        is_client = lambda path: path.endswith(hidden) and threading.current_thread() is threading.main_thread()  # noqa: E731
        counting(patch, "listdir", is_client, lambda _: [])
        wait_until(lambda: not started._outbox._sign.endswith(peer.sign))
        peer.silence = 1000
        rig.exchange._sweep_at = 0
        rig.exchange.poll()
        assert peer.silence < 1 and not peer.is_frozen and not future.done()


def test_the_client_waits_out_failed_calls_but_not_for_ever(rig, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    opens = counting(monkeypatch, "open", lambda path: "/orders/" in path and len(opens) < 2, fail)
    lists = counting(monkeypatch, "listdir", lambda path: path.endswith("replies") and len(lists) < 5, fail)
    rig.start("sound")
    assert rig.worker_of(rig.submit()) == "sound"
    assert (len(opens), len(lists)) == (2, 5)
    with monkeypatch.context() as patch, pytest.raises(BackendError, match="cannot read the run's shared folder"):
        patch.setattr(client, "_LONGEST_OUTAGE", 0.05)
        counting(patch, "listdir", lambda path: path.endswith("replies"), fail)
        rig.until(bool)


def test_a_reply_is_kept_until_there_is_room_for_it(rig, monkeypatch):
    def fail(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(outbox, "_RETRYING_SECONDS", 0)
    rig.start("patient")
    rig.until(lambda: rig.exchange.peers)
    refused = counting(monkeypatch, "open", lambda path: "/replies/" in path and len(refused) < 5, fail)
    assert rig.worker_of(rig.submit()) == "patient" and len(refused) == 5
    counting(monkeypatch, "open", lambda path: "/orders/0" in path, fail)
    with pytest.raises(BackendError, match=r"is full, or you are at your quota there: Disk quota exceeded"):
        rig.submit()


def test_the_client_polls_by_how_long_batches_take_and_not_by_how_many_there_are(rig, monkeypatch):
    pauses = []
    monkeypatch.setattr(rig.exchange._wake, "wait", pauses.append)
    for _ in range(300):
        rig.submit()
    for age in 0, 600:
        for order in rig.exchange.orders():
            order.since = time.monotonic() - age
        rig.exchange.pause()
    assert pauses[0] < 0.01 and pauses[1] == 0.5
