"""The graph against brute-force expansion, under random orders of completion."""

from random import Random

import pytest

from farcall.planning.graph import Graph
from farcall.work.failures import Cause
from farcall.work.nodes import Span, Stage, State

from support.graphs import RandomGraph, members


def observe(nodes):
    ready, failed = set(), set()
    for node in nodes:
        if isinstance(node, Stage):
            ready |= {(node.name, row) for row in members(node.ready)}
            failed |= {(node.name, row) for row in members(node.failed)}
        elif node.state in (State.READY, State.FAILED):
            (ready if node.state is State.READY else failed).add((node.name, 0))
    return ready, failed


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in range(0, 400, 100)], ids=str)
def test_a_task_is_ready_exactly_when_its_own_inputs_are_done(seeds):
    for seed in seeds:
        random = Random(seed)
        model, graph = RandomGraph(random), Graph()
        failure_rate = random.choice([0, 0.05])
        declared, done, raised = [], set(), set()
        while True:
            for _ in range(10):
                graph.settle()
            ready, failed = observe(declared)
            known = {key: needs for key, needs in model.needs.items() if key[0] < len(declared)}
            assert ready == {key for key, needs in known.items() if done.issuperset(needs)} - done - raised, seed
            if len(declared) < len(model.nodes) and (not ready or random.random() < 0.3):
                declared.append(model.nodes[len(declared)])
                model.declare(graph, declared[-1])
                continue
            if not ready:
                break
            number, row = key = random.choice(sorted(ready))
            node, stop = model.nodes[number], row + 1
            if random.random() < failure_rate:
                raised.add(key)
                cause = Cause("", key)
                graph.fail(Span(node, row, stop), cause)
                continue
            while (number, stop) in ready and random.random() < 0.7:
                stop += 1
            done.update((number, at) for at in range(row, stop))
            if isinstance(node, Stage):
                node.ready.remove(row, stop)
                graph.succeed_rows(node, row, stop)
            else:
                graph.succeed(node)
        roots = {}
        for key, needs in model.needs.items():
            roots[key] = {key} & raised | {root for need in needs for root in roots[need]}
        assert failed == {key for key in roots if roots[key]} == model.needs.keys() - done, seed
        for number, row in failed:
            node = model.nodes[number]
            assert (node.cause_at(row) if isinstance(node, Stage) else node.cause).error in roots[number, row], seed
