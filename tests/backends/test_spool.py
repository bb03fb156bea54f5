"""The spool without an engine: jobs are threads here, and a batch's payload says what its host does."""

import os
import threading
import time

import pytest

from farcall.backends import Batch, BatchLost
from farcall.backends.common.spool import exchange, job, peers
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
