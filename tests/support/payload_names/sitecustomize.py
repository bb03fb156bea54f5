"""Has this process add to the file UNPINNED_NAMES each farcall name in its payloads that a release could not move."""

import functools
import importlib.machinery
import os
import sys

# Besides the rebuild functions, a task may hold any public object.
PUBLIC = """
api.arrays.Array api.executor.Executor api.waiting.wait integrations.install.install journal.reading.read_journal
packing.check.check packing.pickler.dumps packing.registry.register packing.residents.per_worker
packing.residents.share work.expressions.index shipping.placement.locate worker.supervisor.host.Host
worker.checkpoints.checkpoint worker.checkpoints.restore api.waiting.cancel
"""
# The journal sends this to workers, and never stores it.
NEVER_STORED = "worker.child.watching.present.look_on_a_worker"
WATCHED = {"farcall.packing.parts": "pack", "farcall.packing.pickler": "dumps"}
NOT_LETTERS = bytes(code for code in range(256) if not bytes([code]).isalpha())
PUBLIC_MODULES = ("farcall.errors.", "farcall.backends.base.")


def names_in(data):
    import pickletools

    memo, stack = {}, []
    for operation, argument, _ in pickletools.genops(data):
        if operation.name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif operation.name in ("BINGET", "LONG_BINGET"):
            stack.append(memo.get(argument))
        elif operation.name != "FRAME":
            if operation.name == "STACK_GLOBAL":
                yield f"{stack[-2]}.{stack[-1]}"
            stack[:] = *stack[-1:], argument if type(argument) is str else None


def check(pieces):
    """Large payloads are skipped: reading them would undo the tests of time and memory."""
    if sum(memoryview(piece).nbytes for piece in pieces) > 100_000 or b"farcall." not in (data := b"".join(pieces)):
        return
    # Many payloads differ only in their numbers.
    if (letters := data.translate(None, NOT_LETTERS)) in checked:
        return
    if len(checked) > 100:
        checked.clear()
    checked.add(letters)
    names = {name for name in names_in(data) if name.startswith("farcall.")} - pinned
    if unpinned := [name for name in names if not name.startswith(PUBLIC_MODULES)]:
        with open(os.environ["UNPINNED_NAMES"], "a") as file:
            file.write("".join(f"{name}\n" for name in unpinned))


def watch(module):
    name = WATCHED[module.__name__]
    unwatched = getattr(module, name)

    def watched(*args, **options):
        made = unwatched(*args, **options)
        check([made] if name == "dumps" else made.pieces)
        return made

    setattr(module, name, functools.wraps(unwatched)(watched))


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in WATCHED:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run(module), watch(module))
        return spec


with open(os.path.join(os.path.dirname(__file__), "rebuilders.txt")) as listed:
    pinned = {f"farcall.packing.{line.partition('(')[0]}" for line in listed}
pinned |= {f"farcall.{name}" for name in [*PUBLIC.split(), NEVER_STORED]}
checked = set()
if "UNPINNED_NAMES" in os.environ:
    sys.meta_path.insert(0, Finder())
