"""A back end with very many workers that take no time, so that only the client is measured."""

import functools
import pickle
from concurrent.futures import Future

from farcall.backends import Backend, Reply, Worker
from farcall.protocol.batches import Order, Outcome, Report
from farcall.protocol.requests import Request


class Simulated(Backend):
    """Returns 1,000 for each task, and claims that each took `task_seconds`."""

    batches = 0
    submits_at_once = True

    def __init__(self, settings):
        self._task_seconds = settings.options["task_seconds"]
        self._workers = [Worker(f"worker-{number}", 1, {"CPU": 1}) for number in range(settings.options["count"])]

    def workers(self):
        return self._workers

    def submit(self, batch):
        Simulated.batches += 1
        count = Request.decode(Order.decode(batch.payload).request).size
        cells = _results(count)
        outcome = Outcome(count, count, True, cells, True, {}, b"", {}, len(cells), count * self._task_seconds, [], [])
        future = Future()
        future.set_result(Reply(Report("any", 0, outcome=outcome).encode(), {}))
        return future

    def _nothing(self, *_):
        """Nothing is stored and nothing runs."""

    put = fetch = release = cancel = close = _nothing


@functools.lru_cache(1024)
def _results(count):
    return pickle.dumps([1000] * count)
