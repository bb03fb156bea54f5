"""Random programs that change modules and settings between calls, against plain calls at the same moments."""

from random import Random

import pytest

from support.processes import run_script

CONFIG = """
    import types
    SCALE, TABLE, ITEMS, OPTIONS = 1, {"a": 0, "inner": {"b": [0]}}, [0], types.SimpleNamespace(depth=0)
    LARGE = {n: n for n in range(100)}
    class Net:
        depth = 0
        def run(self): return self.depth, SCALE
    NET = Net()
    def shift(x, by=0): return x + by
"""
MODEL = """
    import config, decimal, os
    from config import SCALE, TABLE, shift
    FIRST = list(config.ITEMS)
    def everything():
        return config.SCALE, SCALE, TABLE, config.TABLE, config.ITEMS, FIRST, config.OPTIONS, sum(config.LARGE.values())
    def calls(): return config.shift(1), shift(1), config.NET.run()
    def surroundings(): return decimal.Decimal(2) / 3, os.environ.get("MODE")
"""
CHANGES = [
    "config.SCALE = {n}",
    "config.TABLE[{key!r}] = {n}",
    "config.TABLE.pop({key!r}, None)",
    "config.TABLE = {{{key!r}: {n}, 'inner': {{'b': []}}}}",
    "config.TABLE['inner']['b'].append({n})",
    "config.TABLE['inner'] = {{'b': [{n}]}}",
    "config.ITEMS.append([{n}])",
    "config.ITEMS.reverse()",
    "del config.ITEMS[-1:]",
    "config.LARGE[{n}] = -{n}",
    "setattr(config.OPTIONS, {key!r}, {n})",
    "config.Net.depth = {n}",
    "config.NET.depth = {n}",
    "config.Net.run = lambda self: (self.depth, {n})",
    "config.shift.__defaults__ = ({n},)",
    "config.shift = lambda x, by={n}: x * by",
    "decimal.getcontext().prec = {n} + 1",
    "os.environ['MODE'] = {key!r}",
]
TASKS = ["model.everything", "model.calls", "model.surroundings", "config.Net().run", "lambda: config.TABLE"]
CALLS = ["ex.submit(show, {task})", "ex.submit(lambda: show({task}))", "ex.array(show, [{task}])[0]"]


def random_program(random):
    def change():
        return random.choice(CHANGES).format(n=random.randrange(4), key=random.choice("ac"))

    lines = ["import decimal, os, config", *(change() for _ in range(random.randrange(4))), "import model", change()]
    # What was changed before the import of farcall is known only from the script's code.
    lines.insert(random.choice([0, len(lines)]), "import farcall")
    lines += ["show = lambda task: repr(task())", "ex, calls = farcall.Executor(workers=2), []"]
    for _ in range(150):
        task = random.choice(TASKS)
        call = random.choice(CALLS).format(task=task)
        lines.append(change() if random.random() < 0.5 else f"calls.append((show({task}), {call}, {len(lines) + 1}))")
    lines.append("for plain, future, line in calls: assert future.result() == plain, (line, future.result(), plain)")
    return "\n".join(lines)


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))])
def test_tasks_give_what_plain_calls_give(project, seed):
    run_script(project(config=CONFIG, model=MODEL), random_program(Random(seed)))
