"""`concurrency`, `rate` and a function as `backoff`, on local workers. The conformance suite has the rest."""

import asyncio
import contextlib
import decimal
import importlib
import os
import random
import threading
import time
import traceback
import urllib.error
import urllib.request

import pytest

import farcall

from support import commands, web_service
from support.processes import run_script, wait_until, write_script

pytestmark = pytest.mark.slow
large = pytest.mark.large


@pytest.fixture
def one_worker():
    with farcall.Executor(workers=1, progress=False) as executor:
        yield executor


def starts_in(folder):
    return sorted(path.stem for path in folder.glob("*.start*"))


def begin(folder, name, company=0):
    """Note a start, and wait until there have been so many."""
    (folder / f"{name}.start{time.monotonic_ns()}").touch()
    wait_until(lambda: len(starts_in(folder)) >= company)


@pytest.mark.parametrize("count", [0, -1, 2.5, "200", True])
def test_a_count_that_makes_no_sense_shows_the_right_form(ex, count):
    with pytest.raises((TypeError, ValueError), match="as in concurrency=200"):
        ex.options(concurrency=count)


@pytest.mark.parametrize("function", [lambda error: 1, asyncio.sleep])
def test_a_backoff_function_of_another_form_is_refused(ex, function):
    with pytest.raises(TypeError, match="backoff=lambda error, attempt"):
        ex.options(backoff=function)


def test_threads_are_spread_over_the_workers_and_leave_them_free(ex, tmp_path):
    def wait(number):
        begin(tmp_path, number, company=21)
        return os.getpid(), threading.get_ident()

    places = ex.options(concurrency=20).array(wait, range(20))
    wait_until(lambda: len(starts_in(tmp_path)) == 20)
    ex.submit(begin, tmp_path, "plain").result(30)
    assert len(set(places.results(30))) == 20 and len({pid for pid, _ in places.results()}) == 2


def test_coroutines_share_a_loop_and_a_per_worker_object(one_worker):
    barrier = farcall.per_worker(asyncio.Barrier, 10)

    async def meet(_):
        return await barrier.wait()

    assert sorted(one_worker.options(concurrency=10).map(meet, range(10), timeout=30)) == list(range(10))
    assert one_worker.options(concurrency=2).submit(lambda: asyncio.sleep(0, "awaited")).result(30) == "awaited"


def test_per_worker_objects_are_closed_where_they_were_made(tmp_path):
    class Session:
        def __init__(self):
            self.loop = asyncio.get_running_loop()

        async def close(self):
            (tmp_path / f"loop {self.loop is asyncio.get_running_loop()}").touch()

    def close(made_in):
        (tmp_path / f"thread {made_in.ident == threading.get_ident()}").touch()

    session, thread = farcall.per_worker(Session), farcall.per_worker(threading.current_thread, close=close)

    async def use():
        return session.loop.is_running()

    with farcall.Executor(workers=1, progress=False) as ex:
        limited = ex.options(concurrency=2)
        assert limited.submit(use).result(30) and limited.submit(lambda: thread.is_alive()).result(30)
    assert sorted(os.listdir(tmp_path)) == ["loop True", "thread True"]


def test_only_derived_executors_share_a_limit_and_a_task_that_waits_for_it_can_be_cancelled(ex, tmp_path):
    limited = ex.options(concurrency=2)
    futures = [limited.options(name=name).submit(begin, tmp_path, name, company=3) for name in "abc"]
    wait_until(lambda: len(starts_in(tmp_path)) == 2)
    assert futures[2].cancel()
    futures[2] = ex.options(concurrency=2).submit(begin, tmp_path, "unrelated")
    assert [future.result(30) for future in futures] == [None] * 3


def test_a_derived_executor_keeps_its_limits_beside_a_further_one_until_none_takes_them_away(ex, tmp_path):
    hourly, single = ex.options(rate="1/h"), ex.options(concurrency=1)
    assert hourly.submit(abs, -1).result(30) == 1
    first = single.submit(begin, tmp_path, "first", company=3)
    wait_until(lambda: starts_in(tmp_path))
    held = [hourly.options(rate="99/s").submit(abs, -2), single.options(concurrency=9).submit(abs, -3)]
    assert hourly.options(rate=None, backoff=None).submit(begin, tmp_path, "free").result(30) is None
    assert [future.cancel() for future in held] == [True, True]
    single.options(concurrency=None).submit(begin, tmp_path, "free too")
    assert first.result(30) is None


def test_a_limit_that_is_made_for_each_task_gets_a_warning(ex):
    with pytest.warns(UserWarning, match=r"options\(rate='7/s'\) has been called 10 times") as caught:
        for _ in range(20):
            ex.options(rate="7/s")
    assert [warning.filename for warning in caught] == [__file__]


@large
def test_many_small_limits_need_no_more_processes_than_there_are_slots(ex, tmp_path):
    def wait(number):
        begin(tmp_path, number, company=6)
        return os.getpid()

    futures = [ex.options(concurrency=1).submit(wait, number) for number in range(6)]
    assert len({future.result(30) for future in futures}) == 2


@large
def test_tasks_that_state_resources_have_a_process_each(ex, tmp_path):
    def wait(number):
        begin(tmp_path, number, company=2)
        return os.getpid()

    assert len(set(ex.options(concurrency=50, resources={"CPU": 1}).map(wait, range(2), timeout=30))) == 2


def test_output_failures_and_large_results_are_each_tasks_own(tmp_path):
    script = """
        import asyncio, logging, farcall

        logging.basicConfig(format="%(taskName)s: %(message)s")
        barrier = farcall.per_worker(asyncio.Barrier, 3)

        async def talk(number):
            print("I am", end=" ")
            await barrier.wait()
            print(number)
            logging.warning("log of %s", number)
            return bytes([number]) * 2_000_000 if number else 1 / number

        with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
            error, *values = ex.options(concurrency=3, return_exceptions=True).map(talk, range(3))
        assert isinstance(error, ZeroDivisionError) and values == [b"\\1" * 2_000_000, b"\\2" * 2_000_000]
        """
    done = run_script(tmp_path, script)
    assert sorted(done.stdout.splitlines()) == ["I am 0", "I am 1", "I am 2"]
    assert all(f"talk[{number}]: log of {number}" in done.stderr for number in range(3))
    assert commands.farcall("logs", "run.farcall", "talk[1]", cwd=tmp_path).stdout == "I am 1\n"


def test_a_crash_is_traced_to_its_task(one_worker, tmp_path):
    def work(number):
        begin(tmp_path, number, company=6)
        if number == 3:
            os.abort()
        wait_until(lambda: starts_in(tmp_path).count(str(number)) > 1)
        return number

    results = list(one_worker.options(concurrency=6, return_exceptions=True).map(work, range(6), timeout=60))
    assert isinstance(results.pop(3), farcall.WorkerLost) and results == [0, 1, 2, 4, 5]


def test_a_threads_timeout_ends_the_process_and_costs_its_neighbours_nothing(one_worker, tmp_path):
    def hang():
        begin(tmp_path, "late")
        time.sleep(60)

    def outlast_six():
        begin(tmp_path, "neighbour")
        wait_until(lambda: (tmp_path / "go").exists())

    limited = one_worker.options(concurrency=5)
    neighbour = limited.submit(outlast_six)
    for count in range(1, 7):  # More losses than any kind of blame allows.
        wait_until(lambda: starts_in(tmp_path).count("neighbour") == count)  # noqa: B023
        error = limited.options(timeout=0.05).submit(hang).exception(30)
        assert isinstance(error, farcall.TaskTimeout) and "in hang" in str(error)
    (tmp_path / "go").touch()
    assert neighbour.result(30) is None


def test_a_coroutines_timeout_says_where_it_waited(ex):
    async def hang():
        await asyncio.sleep(60)

    error = ex.options(concurrency=5, timeout=0.05).submit(hang).exception(30)
    assert isinstance(error, farcall.TaskTimeout) and "in hang\n" in str(error)


@large
def test_a_coroutine_that_blocks_the_loop_does_not_time_its_neighbours_out(one_worker, tmp_path, monkeypatch):
    monkeypatch.setattr("farcall.worker.supervisor.shared_child.GRACE_SECONDS", 0.1)

    async def work(blocks):
        begin(tmp_path, blocks)
        while len(starts_in(tmp_path)) < 2:
            await asyncio.sleep(0.01)
        time.sleep(60) if blocks else await asyncio.sleep(0.1)

    limited = one_worker.options(concurrency=2, timeout=0.6, return_exceptions=True)
    innocent, blocking = limited.map(work, [False, True], timeout=60)
    assert innocent is None and isinstance(blocking, farcall.TaskTimeout)


def test_each_task_goes_on_from_its_own_checkpoint(ex):
    async def count(name):
        if (state := farcall.restore()) is not None:
            return state
        await asyncio.sleep(1.1)
        farcall.checkpoint(f"saved by {name}")
        raise ConnectionError

    assert list(ex.options(concurrency=9, retries=1).map(count, "abc", timeout=30)) == [f"saved by {n}" for n in "abc"]


@large
def test_max_tasks_per_child_holds():
    with farcall.Executor(workers=1, max_tasks_per_child=3, progress=False) as ex:
        pids = list(ex.options(concurrency=4).map(lambda _: os.getpid(), range(7), timeout=30))
    assert max(map(pids.count, pids)) == 3


@large
def test_every_thread_has_the_scripts_settings_and_edits(tmp_path):
    write_script(tmp_path, "SCALE = 1", "config.py")
    write_script(tmp_path, "import time; time.sleep(0.2)", "slow_import.py")
    script = """
        import time, sklearn, config, slow_import, farcall

        def look(number):
            import sklearn
            time.sleep(0.1 * number)
            if number == 0:
                import slow_import
            return config.SCALE, sklearn.get_config()["working_memory"]

        config.SCALE = 5
        sklearn.set_config(working_memory=7)
        with farcall.Executor(workers=1, progress=False) as ex:
            assert list(ex.options(concurrency=3).map(look, range(3))) == [(5, 7)] * 3
        """
    run_script(tmp_path, script)


def test_coroutines_have_the_scripts_settings(one_worker):
    async def third(_):
        return str(decimal.Decimal(1) / 3)

    with decimal.localcontext(prec=3):
        assert set(one_worker.options(concurrency=3).map(third, range(6))) == {"0.333"}


def test_generators_of_their_own_are_reproducible_and_copies_of_one_are_refused(ex):
    limited = ex.options(concurrency=4, return_exceptions=True)
    assert list(limited.map(random.Random.random, map(random.Random, range(8)))) == [
        random.Random(seed).random() for seed in range(8)
    ]
    results = list(
        limited.array(lambda _, generator: generator.random(), range(3), generator=random.Random(0)).results()
    )
    assert sum(isinstance(result, farcall.FarcallError) for result in results) == 2


@pytest.mark.parametrize("name", ["random", *(pytest.param(name, marks=large) for name in ("numpy.random", "torch"))])
def test_a_task_that_seeds_a_shared_generator_gives_the_answer_of_a_plain_call(ex, name, caplog):
    pytest.importorskip(name)

    def draw(seed):
        library = importlib.import_module(name)
        with contextlib.suppress(BaseException):
            library.manual_seed(seed) if name == "torch" else library.seed(seed)
        time.sleep(0.05)
        return float(library.rand(()) if name == "torch" else library.random())

    assert list(ex.options(concurrency=4).map(draw, range(4), timeout=120)) == list(map(draw, range(4)))
    assert f"it seeds {name}, so it needs a process of its own" in caplog.text


def test_tasks_that_change_the_folder_or_clash_over_a_variable_give_the_answers_of_plain_calls(one_worker, tmp_path):
    def enter(name):
        os.chdir(tmp_path / name)
        time.sleep(0.05)
        return os.path.basename(os.getcwd())

    def export(name):
        try:
            os.environ["CASE"] = name
        finally:
            begin(tmp_path, name, company=2)
        return os.environ["CASE"]

    def agree(name):
        os.environ["KEY"] = "the same"
        begin(tmp_path / "a", name, company=2)
        return os.getpid()

    for name in "ab":
        (tmp_path / name).mkdir()
    limited = one_worker.options(concurrency=2)
    assert list(limited.map(enter, "ab", timeout=60)) == list(limited.map(export, "ab", timeout=60)) == ["a", "b"]
    assert len(set(limited.map(agree, "ab", timeout=60))) == 1


def test_a_seeded_script_gives_no_two_tasks_the_same_numbers(ex):
    random.seed(1)
    assert len(set(ex.options(concurrency=10).map(lambda _: random.random(), range(30)))) == 30


@pytest.mark.parametrize("concurrency", [None, 4])
def test_a_backoff_function_gets_the_whole_exception_and_the_attempt(ex, tmp_path, concurrency):
    def refuse():
        (tmp_path / str(time.monotonic())).touch()
        error = ConnectionError()
        error.response = type("Response", (), {"retry_after": "0.2", "socket": threading.Thread()})
        raise error

    def obey(error, attempt):
        return error.response.retry_after if attempt == 1 else 0.5

    future = ex.options(concurrency=concurrency, retries=2, backoff=obey).submit(refuse)
    assert isinstance(future.exception(30), ConnectionError)
    first, second, third = sorted(map(float, os.listdir(tmp_path)))
    assert second - first > 0.2 and third - second > 0.5


def test_an_http_error_comes_back_without_its_open_response(ex):
    def ask(port):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/1")

    with web_service.running(seconds=0, most_at_once=0) as port:
        error = ex.submit(ask, port).exception(30)
    assert isinstance(error, urllib.error.HTTPError) and (error.code, error.headers["Retry-After"]) == (429, "1")
    assert "stayed on the worker" in "".join(traceback.format_exception(error))


def test_a_backoff_function_gives_a_task_up_with_none(ex, tmp_path):
    once = ex.options(retries=2, backoff=lambda error, attempt: None)
    error = once.submit(lambda: begin(tmp_path, "try") or int("x")).exception(30)
    assert starts_in(tmp_path) == ["try"] and "backoff" not in "".join(traceback.format_exception_only(error))


@large
def test_the_response_of_an_http_error_is_closed_quietly(capfd):
    def ask(_, port):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/1")

    with web_service.running(seconds=0, most_at_once=0) as port, farcall.Executor(workers=1, progress=False) as ex:
        limited = ex.options(concurrency=5, return_exceptions=True)
        assert {error.code for error in limited.array(ask, range(30), port=port).results(60)} == {429}
    assert "Exception ignored" not in capfd.readouterr().err


def test_a_backoff_function_that_fails_leaves_the_task_its_exception(ex):
    error = ex.options(retries=2, backoff=lambda error, attempt: "soon").submit(int, "x").exception(30)
    assert isinstance(error, ValueError) and "the backoff function failed" in "".join(error.__notes__)


def test_a_rate_counts_the_start_of_a_task_that_goes_on_and_holds_up_no_other_work(ex, tmp_path):
    both = ex.options(rate="1/0.1s").array(begin, [tmp_path] * 2, range(2), company=2)
    assert list(both.results(30)) == [None, None]
    hourly = ex.options(rate="1/h")
    assert hourly.submit(abs, -1).result(30) == 1
    held, unrelated = hourly.options(retries=1).submit(abs, -1), ex.options(rate="1/h").submit(abs, -3)
    assert (ex.submit(abs, -2).result(30), unrelated.result(30), held.cancel()) == (2, 3, True)


def test_a_resumed_run_keeps_the_spacing_of_its_rate(tmp_path):
    def start(rate, number):
        with farcall.Executor(workers=1, journal=tmp_path / "run.farcall", progress=False) as ex:
            began = ex.options(rate=rate, name="ask").submit(lambda _: time.time(), number).result(30)
            assert ex.options(rate="1/h", name=f"new {number}").submit(abs, number).result(30) == number
        return began

    first = start("1/h", 1)
    assert start("1/2s", 2) > first + 2


def test_progress_says_when_the_rate_holds_work_back(capfd):
    shown = []
    with farcall.Executor(workers=1, progress=True) as ex:
        hourly = ex.options(rate="1/h").array(abs, range(2))
        try:
            wait_until(lambda: shown.append(capfd.readouterr().err) or "keeping to the rate of 1/h" in "".join(shown))
        finally:
            hourly.cancel()
