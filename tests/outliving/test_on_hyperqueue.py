"""What the next run makes of the work that went on without its script. HyperQueue starts jobs soonest."""

import contextlib
import re
import shutil

import pytest

import farcall

from support import hyperqueue
from support.forecasts import dry_run, state_of_files
from support.outliving import Study, check_adoption
from support.processes import wait_until

pytest.importorskip("hyperqueue")
pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture(scope="module")
def cluster():
    with hyperqueue.cluster() as made:
        yield made


@pytest.fixture
def study(cluster, tmp_path):
    (tmp_path / "study").mkdir()
    with contextlib.closing(Study(tmp_path / "study", cluster.url)) as made:
        yield made
    assert not cluster.leftovers()


def finished_without_a_script(study, *body, tasks=3):
    study.killed_after(2, *body, queued=tasks - 2)
    study.open_gate()
    study.wait_for(running=0, queued=0, ended=tasks)


def test_a_dry_run_counts_what_jobs_have_and_leaves_it_to_them(study, cluster):
    def forecast():
        before = state_of_files(study.folder)
        found = dry_run("script.py", study.backend, cwd=study.folder)
        assert state_of_files(study.folder) == before
        return found

    study.killed_after(2, queued=1)
    study.wait_for(running=2, queued=1, ended=0)
    assert ["a job is at it" in reason for _, reason in sorted(forecast().reasons.items())] == [True, True, False]
    study.open_gate()
    study.wait_for(running=0, queued=0, ended=3)
    (spool,) = cluster.leftovers()
    kept = state_of_files(spool / "ended")
    found = dry_run("script.py", study.backend, cwd=study.folder)
    assert found.counts == {"solve": [3, 3, 0, 0]} and len(kept) == 3 and state_of_files(spool / "ended") == kept
    assert study.status()["outliving"]["ended"] == 3
    assert study.answer(study.start()) == [0, 10, 20] and study.starts() == ["0", "1", "2"]
    rows = list(farcall.records(study.folder / "run.farcall", "solve"))
    assert [(row["n"], row["result"], row["run"]) for row in rows] == [(0, 0, 1), (1, 10, 1), (2, 20, 1)]
    assert all(row["seconds"] > 0 and row["worker"] for row in rows)


def test_the_next_run_waits_for_running_tasks(study):
    check_adoption(study)


def test_finished_results_are_taken_on_any_back_end_and_only_by_their_own_journal(study, tmp_path):
    finished_without_a_script(study)
    copy = shutil.copytree(study.folder, tmp_path / "copy")
    with farcall.Executor(journal=copy / "run.farcall"):
        pass
    for _ in range(2):
        assert study.answer(study.start(backend="local")) == [0, 10, 20]
    assert study.starts() == ["0", "1", "2"]


@pytest.mark.parametrize("has_ended", [True, False])
def test_a_result_is_judged_by_the_files_that_its_task_used(study, has_ended):
    finished_without_a_script(study) if has_ended else study.killed_after(2)
    (study.folder / "factor.txt").write_text("7")
    script = study.start()
    if not has_ended:
        study.wait_until_adopted(2)
        study.open_gate()
    assert study.answer(script) == [0, 7, 14]
    assert re.search("factor.txt (has changed|changed while a task had it)", study.output())
    assert "twice at once" not in study.starts()


def test_inputs_that_the_script_writes_again_rerun_only_a_task_that_still_has_one_open(study):
    body = """
    def read(n):
        with open(f"deck{n}") as deck:
            text = deck.read()
            if n < 2:
                deck.close()
            time.sleep(4 if n else 0)  # Until the watcher has looked.
            with begin(n, gate="gate" if n else None):
                return text

    for n in range(3):
        pathlib.Path(f"deck{n}").write_text(str(n))
    with executor() as ex:
        futures = [ex.submit(read, n) for n in (1, 2, 0)]
        print(json.dumps([future.result() for future in futures]), file=open("answer.log", "w"))
    """
    study.killed_after(2, body)
    script = study.start(body)
    study.wait_until_adopted(2)
    study.open_gate()
    assert study.answer(script) == ["1", "2", "0"]
    assert study.starts() == ["0", "1", "2", "2"]


def test_inputs_that_are_written_again_keep_the_results_that_came_without_a_script(study):
    finished_without_a_script(study)
    (study.folder / "factor.txt").write_text("10")
    assert study.answer(study.start()) == [0, 10, 20]
    assert study.starts() == ["0", "1", "2"]


def test_damaged_results_are_never_used(study, cluster):
    body = """
    def field(n):
        with begin(n):
            return bytes([n]) * 2_000_000

    with executor() as ex:
        print(json.dumps([sorted(set(value)) for value in ex.map(field, range(3))]), file=open("answer.log", "w"))
    """
    finished_without_a_script(study, body)
    (spool,) = cluster.leftovers()
    ends, results = sorted((spool / "ended").iterdir()), sorted((spool / "blobs").glob("r*"))
    ends[0].write_bytes(ends[0].read_bytes()[:-9])
    for result in results:
        result.write_bytes(result.read_bytes().replace(b"\1" * 8, b"\7" * 8, 1))
    assert study.answer(study.start(body)) == [[0], [1], [2]]
    assert study.starts() == ["0", "0", "1", "1", "2"]


def test_a_later_executor_adopts_and_only_the_scripts_end_stops_the_rest(study):
    body = """
    with executor("local") as ex:
        ex.submit(abs, -1).result()
    with executor() as ex:
        futures = [ex.submit(solve, n) for n in (1, 2)]
        print(json.dumps([future.result() for future in futures]), file=open("answer.log", "w"))
    """
    study.killed_after(2, body)
    script = study.start(body)
    study.wait_until_adopted(2)
    study.kill(script)
    assert study.start(body, edit=("(1, 2)", "()")).wait(60) == 0
    assert study.status()["outliving"] is None
    assert study.starts() == ["1", "2"]


def test_calls_are_found_by_their_keys_after_an_insertion(study):
    body = """
    with executor() as ex:
        futures = [ex.submit(solve, n) for n in (1, 2)]
        print(json.dumps([future.result() for future in futures]), file=open("answer.log", "w"))
    """
    study.killed_after(2, body)
    script = study.start(body, edit=("(1, 2)", "(5, 2, 1)"))
    wait_until(lambda: study.status()["running"] == 3)
    study.open_gate()
    assert study.answer(script) == [50, 20, 10]
    assert study.answer(study.start(body, edit=("(1, 2)", "(5, 2, 1)"))) == [50, 20, 10]
    assert study.starts() == ["1", "2", "5"]


def test_a_new_call_stops_every_task_of_its_name_that_is_not_asked_for(study):
    body = """
    def scaled(n, scale):
        with begin(n):
            return n * scale

    with executor() as ex:
        futures = [ex.submit(scaled, n, 1) for n in (1, 2)]
        print(json.dumps([future.result() for future in futures]), file=open("answer.log", "w"))
    """
    study.killed_after(2, body)
    script = study.start(body, edit=("1) for n in (1, 2)", "5) for n in [2]"))
    wait_until(lambda: len(study.starts()) >= 3, 60)
    study.open_gate()
    assert study.answer(script) == [10]
    assert study.starts() == ["1", "2", "2"]


def test_a_call_that_does_not_fit_its_function_stops_no_task(study):
    typos = """
    with executor() as ex:
        errors = [ex.submit(solve, m=0).exception(), ex.array(solve, range(3), scael=2)[0].exception()]
        try:
            next(ex.map(solve, range(3), range(3), buffersize=2))
        except TypeError as error:
            print(json.dumps([type(each).__name__ for each in (*errors, error)]), file=open("answer.log", "w"))
    """
    study.killed_after(2, queued=1)
    assert study.answer(study.start(typos, backend="local")) == ["TypeError"] * 3
    study.wait_for(running=2)
    study.open_gate()
    assert study.answer(study.start()) == [0, 10, 20] and study.starts() == ["0", "1", "2"]


def test_a_call_that_failed_before_stops_no_task_while_the_script_waits_for_it(study):
    body = """
    def step(n):
        with begin(n, gate="gate" if n else None):
            return 1 / n

    with executor() as ex:
        ex.submit(step, 0).exception()
        print(json.dumps(ex.submit(step, 1).result()), file=open("answer.log", "w"))
    """
    script = study.start(body)
    wait_until(lambda: len(study.starts()) == 2 and study.status()["failed"], 60)
    study.kill(script)
    script = study.start(body)
    wait_until(lambda: len(study.starts()) == 3, 60)
    study.open_gate()
    assert study.answer(script) == 1
    assert study.starts() == ["0", "0", "1"]


def test_tasks_that_need_new_processes_get_them_without_a_script(study):
    body = """
    def other(n):
        with begin(n):
            return pathlib.Path(f"deck{n}").read_text()

    with executor() as ex:
        futures = [ex.submit(solve, n) for n in (0, 1)] + [ex.submit(other, n) for n in (2, 3)]
        print(json.dumps([future.result() for future in futures]), file=open("answer.log", "w"))
    """
    for n in 2, 3:
        (study.folder / f"deck{n}").write_text(str(n))
    finished_without_a_script(study, body, tasks=4)
    assert study.answer(study.start(body)) == [0, 10, "2", "3"]


def test_a_running_task_is_stopped_before_the_one_that_it_needs_runs_again(study):
    body = """
    def prepare():
        with open("locks/deck", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return 1

    def simulate(deck):
        with begin("deck"):
            return deck

    with executor() as ex:
        deck = ex.submit(prepare)
        deck.result()
        print(json.dumps(ex.submit(simulate, deck).result()), file=open("answer.log", "w"))
    """
    study.killed_after(1, body)
    script = study.start(body, edit=("return 1", "return 2"))
    wait_until(lambda: len(study.starts()) == 2 or script.poll())
    study.open_gate()
    assert study.answer(script) == 2


def test_one_task_can_be_cancelled_with_no_script_and_when_it_is_adopted(study):
    body = """
    with executor() as ex:
        futures = [ex.submit(solve, n) for n in range(2)]
    print(json.dumps([future.cancelled() or future.result() for future in futures]), file=open("answer.log", "w"))
    """
    study.killed_after(2, body)
    study.command("cancel", "solve#0")
    study.wait_for(running=1)
    script = study.start(body)
    wait_until(lambda: len(study.starts()) == 3)
    study.wait_until_adopted(2)
    study.command("cancel", "solve#1")
    study.command("cancel", "solve#0")
    assert study.answer(script) == [True, True]
    assert study.starts() == ["0", "0", "1"]


def test_tasks_that_drew_the_same_numbers_without_a_script_are_refused_all_the_same(study):
    body = """
    import random

    def draw(n, rng):
        with begin(n):
            return rng.random()

    with executor() as ex:
        [future.result() for future in ex.array(draw, range(2), rng=random.Random(1))]
    """
    finished_without_a_script(study, body, tasks=2)
    assert study.start(body).wait(60) == 1
    assert "drew from copies of the random generator" in study.output()


def test_an_edit_reruns_tasks_that_cannot_be_watched_though_the_script_never_heard_of_one(study, monkeypatch):
    monkeypatch.setenv("FARCALL_WATCH", "python")
    body = """
    def shell(n):
        with begin(n):
            return n * int(os.popen("name=factor; cat $name.txt").read())

    with executor() as ex:
        print(json.dumps(list(ex.map(shell, [1, 2]))), file=open("answer.log", "w"))
    """
    finished_without_a_script(study, body, tasks=2)
    (study.folder / "factor.txt").write_text("7")
    assert study.answer(study.start(body)) == [7, 14]


def test_new_files_of_tasks_that_cannot_be_watched_rerun_nothing(study, monkeypatch):
    monkeypatch.setenv("FARCALL_WATCH", "python")
    body = """
    def shell(n):
        with begin(n, gate="gate" if n else None):
            os.system(f"n={n}; echo > field$n")
            return n

    with executor() as ex:
        first = ex.submit(shell, 0).result()
        print(json.dumps([first, *ex.map(shell, [1, 2])]), file=open("answer.log", "w"))
    """
    script = study.start(body)
    wait_until(lambda: len(study.starts()) == 3)
    study.kill(script)
    study.open_gate()
    study.wait_for(ended=2)
    assert study.answer(study.start(body)) == [0, 1, 2]
    assert study.starts() == ["0", "1", "2"]
