"""A future that makes its parts on first use behaves as a standard one, whichever thread comes first."""

import concurrent.futures
import threading

import pytest

from farcall.system.futures import LeanFuture

from support.processes import wait_until


class Lean(LeanFuture):
    def __init__(self):
        pass


@pytest.mark.parametrize("kind", [concurrent.futures.Future, Lean])
@pytest.mark.parametrize("is_asked_first", [False, True])
def test_a_future_ends_once_and_tells_all_who_ask(kind, is_asked_first):
    future, told = kind(), []
    if is_asked_first:
        future.add_done_callback(told.append)
        for timeout in -1, 0, 0.001:
            with pytest.raises(TimeoutError):
                future.result(timeout)
    future.set_result(7)
    with pytest.raises(concurrent.futures.InvalidStateError):
        future.set_result(8)
    future.add_done_callback(told.append)
    assert told == [future] * (1 + is_asked_first)
    assert (future.result(0), future.exception(0), future.cancel()) == (7, None, False)
    assert concurrent.futures.wait([future], 0).done == {future}


def test_all_threads_that_wait_are_woken_and_one_that_gave_up_leaves_nothing():
    future, got = Lean(), []
    readers = [threading.Thread(target=lambda: got.append(future.result(60))) for _ in range(3)]
    with pytest.raises(TimeoutError):
        future.result(0)
    assert not future._condition.gates
    for reader in readers:
        reader.start()
    wait_until(lambda: len(future._condition.gates) == 3)
    future.set_result(7)
    for reader in readers:
        reader.join()
    assert got == [7] * 3
