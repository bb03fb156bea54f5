"""A batch's record and the table of them, without a driver."""

import itertools
from random import Random

import pytest

from farcall.planning.batches import BatchRecord, BatchState, in_parts, renumbered
from farcall.planning.dispatcher import Dispatcher
from farcall.planning.losses import Decision, History, Incident, Loss, LossKind, Prospects, decide
from farcall.planning.pacing import Timing, batch_size, observe_outcome
from farcall.planning.windows import Windows
from farcall.protocol.batches import Outcome
from farcall.protocol.resources import Capacity
from farcall.work.nodes import Span, Stage
from farcall.work.options import TaskOptions

from support.graphs import members


def rows_of(spans):
    return [row for span in spans for row in range(span.start, span.stop)]


def outcome(ended, kept, failed=()):
    return Outcome(ended, kept, True, b"", True, dict.fromkeys(failed, True), b"", {}, 0, 0, (), ())


@pytest.fixture
def dispatcher():
    return Dispatcher("run", Windows(Capacity([(1, {"CPU": 1})]), Timing(0.1, 0.001)))


@pytest.fixture
def stage():
    return Stage(None, "rows", TaskOptions(retries=1), 100, None)


def test_tasks_leave_a_batch_once_each_in_any_order(stage):
    for seed in range(200):
        random = Random(seed)
        spans = renumbered([Span(stage, 3, 9), Span(stage, 20, 21), Span(stage, 40, 47)])
        batch, rows, still_open = BatchRecord(spans), rows_of(spans), set(range(14))
        while still_open:
            first, last = sorted(random.sample(range(15), 2))
            leaving = sorted(still_open & set(range(first, last)))
            taken = batch.take(first, last)
            still_open -= set(leaving)
            assert rows_of(taken) == [rows[position] for position in leaving], seed
            assert [position for span in taken for position in span.positions] == leaving, seed
            assert {position for position in range(14) if batch.is_open(position)} == still_open, seed


@pytest.mark.parametrize("parts", [1, 2, 4, 50])
def test_parts_are_even_and_hold_each_task_once(stage, parts):
    spans = [Span(stage, 3, 9, 5), Span(stage, 40, 47, 11)]
    divided = [rows_of(part) for part in in_parts(spans, parts)]
    assert list(itertools.chain(*divided)) == rows_of(spans)
    assert len(divided) == min(parts, 13) and max(map(len, divided)) == -(-13 // parts)


def test_a_batch_of_an_earlier_run_keeps_its_name_and_ends_like_any_other(dispatcher, stage):
    batch = dispatcher.start(BatchRecord([Span(stage, 10, 20)], name="earlier-7"))
    dispatcher.move(batch, BatchState.RUNNING, "it was found on a worker")
    assert dispatcher.find("earlier-7") is batch and dispatcher.windows.lane(stage.options.resources).in_window == 1

    succeeded, failed, retried = dispatcher.accept(batch, outcome(ended=6, kept=6, failed=[2]))
    dispatcher.close(batch, "it has ended")
    assert (rows_of(succeeded), failed, rows_of(retried)) == ([10, 11, 13, 14, 15], [], [12])
    assert members(stage.ready) == {16, 17, 18, 19}
    assert dispatcher.find("earlier-7") is None and dispatcher.windows.lane(stage.options.resources).in_window == 0
    states = [state.name for _, name, state, _ in dispatcher.transitions if name == "earlier-7"]
    assert states == ["PREPARING", "RUNNING", "ENDED"]


def test_a_culprit_goes_back_alone_and_the_tasks_after_it_lose_the_history(dispatcher, stage):
    batch = dispatcher.start(BatchRecord([Span(stage, 0, 10)]))
    assert not dispatcher.follow(batch, Decision(History(losses=1, blame=0.5)), 4, "crash")
    queued = [(rows_of(batch.open), batch.history.blame, batch.state) for batch in dispatcher.batches.values()]
    assert queued == [([0, 1, 2, 3], 0, BatchState.QUEUED), ([4], 0.5, BatchState.QUEUED)]
    assert members(stage.ready) == {5, 6, 7, 8, 9}


def test_a_batch_never_goes_back_to_an_earlier_state_and_the_log_stays_short(dispatcher, stage):
    for _ in range(1000):
        batch = dispatcher.start(BatchRecord([Span(stage, 0, 1)]))
        dispatcher.take_back(batch, "a test")
    with pytest.raises(AssertionError, match="from ENDED to RUNNING"):
        dispatcher.move(batch, BatchState.RUNNING)
    assert not dispatcher.batches and len(dispatcher.transitions) <= 200


def test_the_tasks_beside_a_culprit_bring_no_strike_against_its_worker(dispatcher, stage):
    """They would succeed elsewhere, and after three such batches the healthy worker would be set aside."""
    for culprit in 4, None:
        batch = dispatcher.start(BatchRecord([Span(stage, 0, 10)]))
        loss = Loss(LossKind.CRASH, Incident(0, batch.name, ""), worker="healthy", culprit=culprit)
        dispatcher.follow(batch, decide(batch.history, loss, Prospects({"healthy"}, set())), culprit, "crash")
    assert [rows_of(batch.open) for batch in dispatcher.batches.values() if batch.history.failed_on] == [[4]]


def test_the_end_of_a_stage_is_not_cut_into_crumbs_but_a_streams_buffer_is_shared_out():
    stage, timing = Stage(None, "rows", TaskOptions(), 128_000, None), Timing(0.1, 0.0001)
    stage.pace.observe(1e-4, 8, 1000)
    stage.ready.add(0, 200)
    assert batch_size(stage, 200, 2, timing) == 1000
    stage.open = True
    assert batch_size(stage, 200, 2, timing) == 100


def test_one_slow_task_at_a_halt_is_outweighed_by_the_next_batch(stage):
    batch = BatchRecord([Span(stage, 0, 100)])
    observe_outcome(batch, outcome(50, 50)._replace(seconds=0.05, durations=[0.02]))
    assert stage.pace.seconds == 0.02
    observe_outcome(batch, outcome(20, 20)._replace(seconds=0.02))
    assert stage.pace.seconds == 0.001


@pytest.mark.parametrize(("seconds", "rows"), [(1e-5, 1024), (2e-6, 2000), (1e-7, 4096)])
def test_a_batch_has_a_megabyte_of_rows_unless_it_takes_more_to_be_worth_sending(seconds, rows):
    stage = Stage(None, "rows", TaskOptions(), 100_000, None)
    stage.pace.observe(seconds, 1024, 1000)
    stage.ready.add(0, stage.size)
    assert batch_size(stage, stage.size, 2, Timing(1, 0.001)) == pytest.approx(rows, abs=1)
