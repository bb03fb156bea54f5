import os
import threading
import time

import pytest

import farcall

from support.processes import run_script, wait_until

joblib = pytest.importorskip("joblib")
Parallel, delayed = joblib.Parallel, joblib.delayed


@pytest.fixture(scope="module")
def executor():
    import farcall.integrations.joblib

    with farcall.Executor(workers=4) as executor:
        yield executor


@pytest.fixture
def on_farcall(executor):
    with joblib.parallel_config(backend="farcall", executor=executor):
        yield


def test_results_in_order_from_other_processes(on_farcall):
    pairs = Parallel()(delayed(lambda n: (n * n, os.getpid()))(n) for n in range(3000))
    assert [square for square, _ in pairs] == [n * n for n in range(3000)]
    assert os.getpid() not in {pid for _, pid in pairs}
    assert Parallel()([]) == []
    assert [joblib.effective_n_jobs(n) for n in (-1, -2, -9, 1, 7)] == [4, 3, 2, 1, 7]


@pytest.mark.parametrize("n_jobs", [2, 3])
def test_n_jobs_run_at_once_and_no_more(on_farcall, n_jobs):
    def nap():
        start = time.time()
        time.sleep(0.3)
        return start, time.time()

    spans = Parallel(n_jobs, pre_dispatch="all")(delayed(nap)() for _ in range(3 * n_jobs))
    assert max(sum(start <= moment < stop for start, stop in spans) for moment, _ in spans) == n_jobs


@pytest.mark.slow
def test_a_parallel_for_each_value_of_a_global_gives_the_serial_answers(tmp_path):
    (tmp_path / "config.py").write_text("SCALE = 0\ndef scaled(n): return n * SCALE")
    source = """
    import joblib, config, farcall.integrations.joblib
    for config.SCALE in 1, 2, 3:
        print(*joblib.Parallel(2, backend="farcall")(joblib.delayed(config.scaled)(n) for n in (1, 10)))
    """
    assert run_script(tmp_path, source).stdout.split() == ["1", "10", "2", "20", "3", "30"]


def test_errors_arrive_as_themselves_and_the_next_call_works(on_farcall):
    with Parallel(2) as parallel:
        with pytest.raises(ZeroDivisionError):
            parallel(delayed(divmod)(1, n) for n in range(-20, 20))
        with pytest.raises(farcall.PackError, match="generator"):
            parallel([delayed(list)(n for n in range(3))])
        with pytest.raises(farcall.WorkerLost):
            parallel([delayed(os._exit)(3)])
        assert parallel(delayed(abs)(-n) for n in range(5)) == [0, 1, 2, 3, 4]
    wait_until(lambda: "farcall-joblib" not in [thread.name for thread in threading.enumerate()])
    with pytest.raises(TypeError, match=r"farcall\.Executor"):
        joblib.parallel_config(backend="farcall", executor="local")


def test_calls_that_overlap(on_farcall):
    first, second = (Parallel(2, return_as="generator")(map(delayed(pow), range(200), [p] * 200)) for p in (2, 3))
    assert Parallel(2)([delayed(abs)(-1)]) == [1]
    assert list(zip(first, second, strict=True)) == [(n**2, n**3) for n in range(200)]


@pytest.mark.slow
def test_scikit_learn_agrees_with_itself(on_farcall):
    pytest.importorskip("sklearn")
    from sklearn import datasets, model_selection, svm

    data = datasets.load_iris(return_X_y=True)
    ours, serial = (
        model_selection.GridSearchCV(svm.SVC(), {"C": [0.01, 1, 10]}, n_jobs=n_jobs).fit(*data) for n_jobs in (2, 1)
    )
    assert list(ours.cv_results_["mean_test_score"]) == list(serial.cv_results_["mean_test_score"])


def test_the_shared_executor(tmp_path):
    source = """
        import os, time
        import farcall.integrations.joblib
        from joblib import Parallel, delayed, parallel_config

        def meet(folder, count):
            os.makedirs(f"{folder}/{os.getpid()}", exist_ok=True)
            deadline = time.time() + 30
            while len(os.listdir(folder)) < count and time.time() < deadline:
                time.sleep(0.02)
            time.sleep(0.3)
            return os.getpid()

        def nested():
            import farcall.integrations.joblib
            implicit = Parallel(2)(delayed(os.getpid)() for _ in range(4))
            with parallel_config(backend="farcall"):
                explicit = Parallel(2)(delayed(os.getpid)() for _ in range(4))
            return {*implicit, *explicit} == {os.getpid()}

        def fail_or_hang(n):
            time.sleep(1000 * n or 0.5)
            raise KeyError(n)

        with parallel_config(backend="farcall"):
            first, second = (set(Parallel(3)(delayed(meet)(name, 3) for _ in range(3))) for name in "ab")
            print(len(first), first == second or os.cpu_count() > 3 and bool(first & second))
            print(Parallel(2)(delayed(nested)() for _ in range(3)))
            try:
                Parallel(2)(delayed(fail_or_hang)(n) for n in range(4))
            except KeyError as error:
                print(error, Parallel(2)([delayed(abs)(-1)]))
    """
    done = run_script(tmp_path, source, timeout=100)
    assert (done.stdout, done.stderr) == ("3 True\n[True, True, True]\n0 [1]\n", "")


@pytest.mark.engine
@pytest.mark.slow
def test_the_back_end_comes_from_the_environment(tmp_path):
    pytest.importorskip("distributed")
    source = """
        import sys
        import joblib
        import farcall.integrations.joblib

        if __name__ == "__main__":
            with joblib.parallel_config(backend="farcall"):
                print(joblib.Parallel()(joblib.delayed(abs)(-n) for n in range(3)))
            print("distributed" in sys.modules)
    """
    assert run_script(tmp_path, source, env={"FARCALL_BACKEND": "dask"}).stdout == "[0, 1, 2]\nTrue\n"


def test_calls_in_one_batch_have_their_own_arguments(on_farcall):
    class Clock:
        now = 0

        def advance(self, log):
            self.now += 1
            log.append(1)
            return self.now, len(log)

    clock, log = Clock(), []
    assert set(Parallel(2, batch_size=5)(delayed(clock.advance)(log) for _ in range(20))) == {(1, 1)}


@pytest.mark.recent
def test_the_initializer_and_the_limit_on_threads(executor):
    def look():
        return os.environ.get("STATE"), os.environ["OMP_NUM_THREADS"]

    with joblib.parallel_config(backend="farcall", executor=executor, inner_max_num_threads=3):
        prepared = Parallel(2, initializer=lambda word: os.environ.update(STATE=word), initargs=("ready",))
        assert set(prepared(delayed(look)() for _ in range(4))) == {("ready", "3")}
    assert executor.submit(look).result() == (None, "1")


@pytest.mark.recent
def test_the_limit_on_threads_reaches_libraries_that_joblib_does_not_know(executor):
    with joblib.parallel_config(backend="farcall", executor=executor, inner_max_num_threads=3):
        assert Parallel(2)(delayed(os.getenv)("RAYON_NUM_THREADS") for _ in range(2)) == ["3", "3"]


@pytest.mark.recent
def test_calls_share_workers_only_if_their_initializers_are_equal():
    def state():
        return os.environ["STATE"], os.getpid()

    words = ["first"]
    with farcall.Executor(workers=1) as ex, joblib.parallel_config(backend="farcall", executor=ex):
        seen = []
        for word in "first", "first", "second":
            words[0] = word
            prepared = Parallel(2, initializer=lambda words: os.environ.update(STATE=words[0]), initargs=(words,))
            seen += prepared([delayed(state)()])
    assert seen[0] == seen[1] and seen[2][0] == "second"


def test_one_job_runs_here_and_says_that_it_has_no_timeout(on_farcall):
    for backend in "loky", None:
        with pytest.warns(UserWarning, match="'SequentialBackend' does not support timeout"):
            assert Parallel(1, backend=backend, timeout=5)([delayed(os.getpid)()]) == [os.getpid()]
