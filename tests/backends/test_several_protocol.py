"""A list of back ends passes on every part of the protocol."""

import dataclasses
from concurrent.futures import Future

import pytest

from farcall.backends import Backend, Batch, BatchLost, Demand, Settings, Worker
from farcall.backends.several import backend as several

from support.processes import wait_until

# The parts of `Backend` that a list rightly leaves as they are there.
INHERITED = {
    "options_for": "a list is never a member",
    "recall": "one member cannot hold back the batches of another",
    "spare_batches": "a batch that waits with one member could not go to another that is free",
    "reconnect": "it reconnects its members by itself, and never raises Disconnected",
}


class Recording(Backend):
    """It has one slot, and keeps what it is given."""

    grows = False

    def __init__(self, settings):
        self.submitted, self.demands = [], []

    def workers(self):
        return [Worker("only", 1, {"CPU": 1, "memory": 1e9})]

    def submit(self, batch):
        self.submitted.append((batch, future := Future()))
        return future

    def demand(self, demands):
        self.demands += demands

    def close(self, *_):
        pass

    put = fetch = release = cancel = close


class Cluster(Recording):
    overhead, batch_seconds = 0.5, 7
    grows = grows_by_queue = True
    lists_workers = False
    lacks = {"timeout": "it cannot", "GPU": "it has none"}  # noqa: RUF012

    def most_memory(self, resources):
        return 64e9

    def waiting_for(self):
        return "the queue is long"


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """A list, and then its members."""
    members = [Recording(None), Cluster(None)]
    monkeypatch.setattr(several, "open_backend", lambda settings: members[int(settings.run[-1])])
    both = several.Several(Settings(["local", "local"], "run", tmp_path, None, {}, {}), patience=1)
    both.workers()
    yield both, *members
    both.close()


def test_no_part_of_the_protocol_is_left_to_its_default(opened):
    parts = {name for name in vars(Backend) if not name.startswith("_")}
    assert parts - vars(several.Several).keys() - vars(opened[0]).keys() == INHERITED.keys()


def test_what_one_member_says_of_itself_holds_for_the_list(opened):
    both, _, _ = opened
    assert (both.overhead, both.batch_seconds, both.lacks) == (0.5, 7, {"timeout": "it cannot"})
    assert both.grows and both.grows_by_queue and not both.lists_workers
    assert both.waiting_for() == "the queue is long"
    assert both.most_memory({"CPU": 1}) == 64e9 and both.most_memory({"CPU": 1, "GPU": 1}) == 0


def test_a_batch_a_demand_and_a_loss_pass_whole(opened):
    both, first, second = opened
    batch = Batch("a", b"order", {}, {"CPU": 1}, print, avoid=["x"], suspects=["y"], duration=3, expected=2)
    future = both.submit(batch)
    given, its_future = wait_until(lambda: first.submitted)[0]
    assert dataclasses.replace(given, report=print) == batch
    its_future.set_exception(lost := BatchLost("killed", out_of_memory=True))
    assert future.exception(10) is lost
    both.demand([demand := Demand({"CPU": 1}, 5, 4.0, 3.0, 2.0)])
    assert wait_until(lambda: second.demands) == [demand]
