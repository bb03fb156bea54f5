"""The planner on an engine that loses, repeats and reorders replies, with a client that restarts."""

import collections
from random import Random

import pytest

from farcall.planning import dispatcher as blame
from farcall.planning.dispatcher import Dispatcher
from farcall.planning.graph import Graph
from farcall.planning.nodes import Cause, Stage, State

from support.graphs import RandomGraph

RAISES, CRASHES, FLAKY = "raises", "crashes", "flaky"


def compute(key, inputs):
    return hash((key, *inputs))


class Client:
    """One life of the client. `journal` outlives it."""

    def __init__(self, seed, journal, random, habits):
        self.model, self.graph = RandomGraph(Random(seed), retries=1), Graph()
        self.dispatcher = Dispatcher(self.graph, box=1.0, overhead=0.01)
        self.journal, self.random, self.habits = journal, random, habits
        self.values, self.endings, self.raised_before = {}, collections.Counter(), set()
        self.mail, self.now, self.gave_up = [], 0.0, set()
        for node in self.model.nodes:
            node.pace.observe(random.choice([0.01, 0.2, 2]), 0)
            if isinstance(node, Stage):
                node.screening = True
            self.model.declare(self.graph, node)

    @property
    def finished(self):
        return len(self.endings) == len(self.model.needs)

    def end(self, node, start, stop, values=None):
        keys = [(node.work, row) for row in range(start, stop)]
        self.endings.update(keys)
        if values is None:
            cause = Cause("", None)
            self.graph.fail_rows(node, start, stop, cause) if isinstance(node, Stage) else self.graph.fail(node, cause)
        else:
            self.values.update(zip(keys, values, strict=True))
            self.graph.succeed_rows(node, start, stop) if isinstance(node, Stage) else self.graph.succeed(node)

    def advance(self):
        graph = self.graph
        graph.settle()
        for stage, start, stop, _ in graph.doomed:
            self.endings.update((stage.work, row) for row in range(start, stop))
        self.endings.update((task.work, 0) for task in graph.resolved)
        graph.doomed, graph.resolved = [], []
        self.reuse_recorded()
        self.dispatcher.collect(self.now)
        for lane in self.dispatcher.lanes.values():
            lane.slots = self.random.randint(1, 3)
            while lane.has_work and (assignment := self.dispatcher.take(lane)):
                self.run_remotely(assignment)

    def reuse_recorded(self):
        for stage in self.graph.unscreened_stages:
            for start, stop in stage.unscreened.take(stage.size, 0, stage.size, stage.size):
                for row in range(start, stop):
                    if (stage.work, row) in self.journal:
                        self.end(stage, row, row + 1, [self.journal[stage.work, row]])
                    else:
                        self.graph.give_back_rows(stage, row, row + 1)
        for task in self.graph.ready_tasks:
            if (task.work, 0) in self.journal and task.state is State.READY:
                self.end(task, 0, 1, [self.journal[task.work, 0]])

    def run_remotely(self, assignment):
        random, attempt = self.random, assignment.attempt
        keys = [(s.node.work, row) for s in assignment.spans(0, assignment.count) for row in range(s.start, s.stop)]
        visible = {**self.values}
        needed = {need for key in keys for need in self.model.needs[key]}
        if not needed <= visible.keys() | set(keys):
            # Half of a lost chain, without its head.
            assert assignment.losses
            self.dispatcher.recall(attempt, recheck=True)
            return
        values, failures, letters = [], {}, []
        for position, key in enumerate(keys[: random.choice([len(keys), random.randint(1, len(keys))])]):
            if not all(need in visible for need in self.model.needs[key]):
                break
            assert key not in self.journal, "a recorded task was sent again"
            habit = self.habits.get(key)
            if habit == CRASHES:
                letters = [("lose", attempt, blame.CRASH, position)]
                break
            if habit == RAISES or (habit == FLAKY and key not in self.raised_before):
                failures[position] = True
            else:
                visible[key] = compute(key, [visible[need] for need in self.model.needs[key]])
            values.append(visible.get(key))
        if not letters:
            letters = [("reply", attempt, values, len(values), failures, True)]
            if random.random() < 0.3:
                early = values[: random.randrange(len(values))]
                some = {at: True for at in failures if at < len(early)}
                letters.append(("reply", attempt, early, len(values), some, False))
        fate = random.random()
        if fate < 0.2:
            # Given up for lost; the reply may turn up all the same.
            letters = [("lose", attempt, blame.LOSS, None), *letters * (fate < 0.1)]
        self.mail += letters * random.choice([1, 1, 2])

    def deliver(self):
        kind, attempt, *content = self.mail.pop(self.random.randrange(len(self.mail)))
        if kind == "lose":
            if span := self.dispatcher.lose(attempt, self.now, *content):
                self.gave_up.add((span.node.work, span.start))
                self.end(*span[1:])
            return
        values, kept, failures, final = content
        accepted = self.dispatcher.accept(attempt, len(values), kept, failures, final)
        for position, node, start, stop in accepted.succeeded:
            for row in range(start, stop):
                assert (node.work, row) not in self.journal, "a result was recorded twice"
                self.journal[node.work, row] = values[position + row - start]
            self.end(node, start, stop, values[position : position + stop - start])
        self.raised_before.update((span.node.work, span.start) for span in accepted.retried)
        for span in accepted.failed:
            self.end(*span[1:])


@pytest.mark.parametrize("seeds", [range(start, start + 250) for start in range(0, 1000, 250)], ids=str)
def test_each_task_ends_exactly_once_with_the_right_value(seeds):
    unlucky = tasks = 0
    for seed in seeds:
        random, journal = Random(-seed), {}
        needs = RandomGraph(Random(seed)).needs
        habits = {key: random.choice([RAISES, CRASHES, FLAKY, FLAKY]) for key in needs if random.random() < 0.04}
        client = Client(seed, journal, random, habits)
        for _ in range(20_000):
            client.advance()
            if client.finished and not client.mail:
                break
            client.now += random.random()
            event = random.random()
            if event < 0.01:
                client = Client(seed, journal, random, habits)
            elif event < 0.02:
                for attempt in list(client.dispatcher.in_flight):
                    client.dispatcher.recall(attempt)
            elif client.mail:
                client.deliver()
        assert client.endings == dict.fromkeys(needs, 1), seed
        assert not client.dispatcher.in_flight, seed
        expected = {}
        for key, inputs in needs.items():
            runs = habits.get(key) not in (RAISES, CRASHES) and key not in client.gave_up
            if runs and all(need in expected for need in inputs):
                expected[key] = compute(key, [expected[need] for need in inputs])
        assert client.values == expected == journal, seed
        unlucky += sum(habits.get(key) != CRASHES for key in client.gave_up)
        tasks += len(needs)
    # Five losses in a row, at one in five each, do happen.
    assert unlucky < tasks / 1000
