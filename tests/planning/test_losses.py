"""What follows a loss is a pure function, so each rule is tried here without an engine."""

import math

import pytest

from farcall.planning.losses import History, Incident, Loss, LossKind, Prospects, decide

ONE_GOOD_WORKER = Prospects(eligible={"a"}, proven={"a"})


def loss(kind, **facts):
    return Loss(kind, Incident(0, "batch", "any words at all: SIGKILL, memory"), **{"worker": "a", **facts})


def losses_until_given_up(make_loss, prospects=ONE_GOOD_WORKER, most=100):
    history = History()
    for count in range(1, most + 1):
        history, gives_up, _, _ = decide(history, make_loss(count), prospects)
        if gives_up:
            return count
    return math.inf


@pytest.mark.parametrize(
    ("kind", "chances"),
    [
        (LossKind.TIMEOUT, 1),
        (LossKind.CANNOT_RESTART, 1),
        (LossKind.ALL_MEMORY, 2),
        (LossKind.CRASH, 3),
        (LossKind.KILLED, 5),
        (LossKind.LOST, 5),
        (LossKind.MISHAP, 50),
        (LossKind.FROZEN, 50),
        (LossKind.MEMORY, math.inf),
        (LossKind.HALTED, math.inf),
    ],
)
def test_a_task_has_so_many_chances(kind, chances):
    assert losses_until_given_up(lambda _: loss(kind, culprit=0)) == chances


@pytest.mark.parametrize("kind", LossKind)
def test_every_kind_is_decided_and_no_batch_is_given_up_for_one_task_that_nobody_has_seen(kind):
    untried = Prospects(eligible={"a", "b"}, proven=set())
    history = History().with_failure("a", Incident(0, "batch", ""))
    decision = decide(history, loss(kind), untried)
    assert not decision.gives_up and decision.history.blame == 0


def test_a_batch_with_no_culprit_goes_back_in_parts_after_a_growing_pause():
    first = decide(History(), loss(LossKind.LOST), ONE_GOOD_WORKER)
    second = decide(first.history, loss(LossKind.LOST), ONE_GOOD_WORKER)
    assert first.parts > 1 and 0 < first.delay < second.delay


def test_progress_clears_the_blame():
    assert losses_until_given_up(lambda _: loss(LossKind.CRASH, culprit=0, has_checkpoint=True)) == math.inf


def test_workers_that_have_never_finished_anything_do_not_use_up_the_chances():
    def on_the_next_worker(count):
        return loss(LossKind.CRASH, culprit=0, worker=f"w{count}")

    workers = {f"w{count}" for count in range(1, 100)}
    assert losses_until_given_up(on_the_next_worker, Prospects(workers, proven=set())) == 9
    assert losses_until_given_up(on_the_next_worker, Prospects(workers, proven={"w2"})) == 3


@pytest.mark.parametrize(("seconds", "chances"), [(55, 2), (10, 50), (0, math.inf)])
def test_a_time_limit_counts_only_against_a_task_that_had_most_of_it(seconds, chances):
    assert losses_until_given_up(lambda _: loss(LossKind.MOVED, is_alone=True, seconds=seconds, lifetime=60)) == chances


@pytest.mark.parametrize(("duration", "chances"), [(100, 3), (50, math.inf)])
def test_work_that_every_worker_declines_is_refused_only_if_it_outlasts_them(duration, chances):
    assert losses_until_given_up(lambda _: loss(LossKind.DECLINED, duration=duration, lifetime=60)) == chances


@pytest.mark.parametrize(("batches", "chances"), [(1, 8), (2, math.inf)])
def test_a_task_is_blamed_for_a_broken_connection_only_when_it_was_out_alone(batches, chances):
    assert losses_until_given_up(lambda _: loss(LossKind.DISCONNECTED, is_alone=True, batches=batches)) == chances
