"""Random task graphs, each with its dependencies spelled out the slow way."""

import operator
import types

from farcall.work.expressions import Affine, Table, index
from farcall.work.nodes import Barrier, Link, Rows, Stage, Task
from farcall.work.options import TaskOptions
from farcall.work.pace import Pace

OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]


def random_expression(random, size, depth=3):
    """A symbolic index, and the list of its values by plain arithmetic."""
    if depth == 0 or random.random() < 0.2:
        return index(size), list(range(size))
    left, left_values = random_expression(random, size, depth - 1)
    constant = random.randint(-4, 7)
    right = constant, [constant] * size
    if random.random() < 0.3:
        right = random_expression(random, size, depth - 1)
    operands = [(left, left_values), right]
    if random.random() < 0.25:
        operands.reverse()
    operation = random.choice(OPERATORS)
    if operation in (operator.floordiv, operator.mod) and 0 in operands[1][1]:
        return left, left_values
    return operation(operands[0][0], operands[1][0]), list(map(operation, operands[0][1], operands[1][1]))


def random_link(random, upstream, size):
    """A link, and for each row the upstream rows that it needs."""
    form = random.choice(["point", "point", "slice", "list"]) if upstream.size else "slice"
    if form == "list":
        rows = [random.randrange(upstream.size) for _ in range(size)]
        return Link(upstream, Table(rows)), [[row] for row in rows]
    start, starts = random_expression(random, size)
    if form == "point":
        if not all(0 <= row < upstream.size for row in starts):
            start, starts = start % upstream.size, [row % upstream.size for row in starts]
        return Link(upstream, start), [[row] for row in starts]
    stop, stops = random_expression(random, size)
    if random.random() < 0.4:
        start, starts = Affine(size, 0, 0), [0] * size
    step = random.choice([1, 1, 1, 2, 3])
    rows = list(range(upstream.size))
    return Link(upstream, start, stop, step), [
        rows[max(0, low) : max(0, high) : step] for low, high in zip(starts, stops, strict=True)
    ]


class RandomGraph:
    """`nodes` in order of declaration, each with its number as `name`; `needs` by (number, row)."""

    def __init__(self, random, retries=0):
        self.nodes, self.needs, self.row_barriers = [], {}, {}
        call = types.SimpleNamespace(function=types.SimpleNamespace(pace=Pace()), weight=0)
        for number in range(random.randint(2, 9)):
            policy = TaskOptions((("CPU", random.choice([1.0, 1.0, 2.0])),), retries)
            if random.random() < 0.45:
                needs, keys = self._some_needs(random, 0.8)
                node = Task(call, number, policy, needs)
                self.needs[number, 0] = keys
            else:
                node = self._stage(random, number, policy)
            self.nodes.append(node)

    def _stage(self, random, number, policy):
        size = random.choice([0, 1, 3, 8, 20, 33])
        stages = [node for node in self.nodes if isinstance(node, Stage)]
        links = [random_link(random, random.choice(stages), size) for _ in range(random.randint(0, 2) if stages else 0)]
        stage = Stage(None, number, policy, size, None)
        stage.links = [link for link, _ in links]
        common, common_keys = self._some_needs(random, 0.25)
        stage.barrier = Barrier(common, stage, None) if common else None
        self.row_barriers[number] = []
        for row in range(size):
            own, own_keys = self._some_needs(random, 0.04)
            if own:
                self.row_barriers[number].append(Barrier(own, stage, row))
            linked = [(link.upstream.name, needed) for link, rows in links for needed in rows[row]]
            self.needs[number, row] = linked + common_keys + own_keys
        return stage

    def _some_needs(self, random, chance):
        needs, keys = [], []
        while self.nodes and random.random() < chance:
            chance /= 3
            node = random.choice([self.nodes[-1], random.choice(self.nodes)])
            if isinstance(node, Task):
                needs.append(node)
                keys.append((node.name, 0))
            else:
                rows = range(node.size)[random.randint(0, 5) : random.randint(0, 40) : random.choice([1, 1, 3, -1])]
                needs.append(Rows(node, random.choice([rows, list(rows)])))
                keys += [(node.name, row) for row in rows]
        return needs, keys

    def declare(self, graph, node):
        if isinstance(node, Task):
            graph.add(node)
        else:
            graph.add_stage(node)
            graph.grow(node, node.size, self.row_barriers[node.name])


def members(index_set):
    return {row for start, stop in index_set for row in range(start, stop)}
