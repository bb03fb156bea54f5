"""Random scripts with closures, methods, callbacks and changed state, against the rule in the manual.

The rule: a task has its own copy of its arguments, and of its function if they have changeable state in common.
Otherwise the function's globals and closure stay with the worker from task to task.
"""

from random import Random

import pytest

from support.processes import run_script

VARIABLES = {
    "ITEMS": ("[]", ["ITEMS.append(1)", "heapq.heappush(ITEMS, 1)", "list.insert(ITEMS, 0, 1)"], "len(ITEMS)"),
    "TABLE": ("{'n': 0}", ["TABLE['n'] += 1", "operator.setitem(TABLE, 'n', TABLE['n'] + 1)"], "TABLE['n']"),
    "BYTES": ("bytearray(1)", ["BYTES[0] += 1", "memoryview(BYTES)[0] += 1"], "BYTES[0]"),
    "DEEP": ("((((((((([],),),),),),),),),)", [f"DEEP{'[0]' * 9}.append(1)"], f"len(DEEP{'[0]' * 9})"),
    "COUNT": ("0", ["COUNT += 1"], "COUNT"),
}
CALLBACKS = ["change", "lambda: change()", "Helper()", "Helper().__call__", "functools.partial(change)"]
TASKS = ["task", "Model().run", "Model()", "functools.partial(Model().run)", "functools.partial(with_log, [])"]
CALLS = [
    "[ex.submit(f, g).result() for _ in range(3)]",
    "[ex.array(f, [g]).results().__next__() for _ in range(3)]",
    "sorted(ex.map(f, iter([g] * 3)))",
    "sorted(ex.map(f, [g] * 3, buffersize=2))",
    "sorted(ex.array(f, [g] * 3).results())",
]


def random_case(random, number):
    """Its source, which runs in a namespace of its own, and what its three tasks give."""
    own, changed = random.choice(list(VARIABLES)), random.choice(list(VARIABLES))
    in_closure, padding = random.random() < 0.5, random.choice([0, 10, 400_000])
    declare = "nonlocal COUNT" if in_closure else "global COUNT"
    body = f"""
{"; ".join(f"{name} = {start}" for name, (start, _, _) in VARIABLES.items())}
PADDING = bytes({padding})
def change():
    {declare * (changed == "COUNT")}
    {random.choice(VARIABLES[changed][1])}
class Helper:
    def __call__(self): change()
def task(callback):
    {declare * (own == "COUNT")}
    callback()
    {random.choice(VARIABLES[own][1])}
    return {number}, len(PADDING), {VARIABLES[own][2]}
def with_log(log, callback):
    log.append(1)
    return task(callback) * len(log)
class Model:
    def __init__(self): self.log = []
    def run(self, callback): return with_log(self.log, callback)
    __call__ = run
f, g = {random.choice(TASKS)}, {random.choice(CALLBACKS)}
"""
    if in_closure:
        body = "def make():" + body.replace("\n", "\n    ") + "return f, g\nf, g = make()\n"
    counts = [2, 2, 2] if own == changed else [1, 2, 3]
    return f"{body}got = {random.choice(CALLS)}", [(number, padding, count) for count in counts]


@pytest.mark.parametrize("seed", range(2))
def test_tasks_keep_to_the_rule(tmp_path, seed):
    random = Random(seed)
    (tmp_path / "cases").write_text(repr([random_case(random, number) for number in range(150)]))
    source = """
        import ast, functools, heapq, operator, farcall
        with farcall.Executor(workers=1, progress=False) as ex:
            for text, expected in ast.literal_eval(open("cases").read()):
                space = dict(__name__="__main__", ex=ex, functools=functools, heapq=heapq, operator=operator)
                exec(text, space)
                assert space["got"] == expected, f"{text}\\ngave {space['got']}, not {expected}"
    """
    run_script(tmp_path, source)
