"""What `status`, `logs` and the table say of a case that has failed, and of a start that got no workers."""

import os
import re
import socket
import time

import pandas
import pytest

import farcall
from farcall.cli import main
from farcall.remote.standing import summary_of

from support import commands
from support.processes import wait_until, write_script

pytestmark = pytest.mark.slow


def deck(case):
    return case.upper()


def solve(deck):
    return deck


def post(solved, label):
    return int(solved)


def test_a_failed_task_is_traced_to_its_case_and_a_failed_start_hides_no_result(tmp_path, capsys):
    journal = str(tmp_path / "run.farcall")
    with farcall.Executor("local", workers=1, journal=journal, progress=False) as ex:
        posts = ex.array(post, ex.array(solve, ex.array(deck, ["1", "bad"])), label="deck[0]")
        error = posts[1].exception()
    arguments = "solved='solve[1]' (deck='deck[1]' (case='bad')), label='deck[0]'"
    assert arguments in "".join(error.__notes__)
    assert main(["status", journal]) == main(["logs", journal, "post[1]"]) == 0
    said = capsys.readouterr()
    assert f"({arguments})" in said.out and f"({arguments})" in said.err

    with pytest.raises(farcall.BackendError, match="names no host"):
        farcall.Executor("ssh", journal=journal)
    assert main(["status", journal]) == 0
    said = capsys.readouterr().out
    assert "failed after" in said and "names no host" in said and "pending" not in said
    solves, decks = (pandas.DataFrame(farcall.records(journal, name)) for name in ("solve", "deck"))
    table = solves.merge(decks, left_on="deck", right_on="task")
    assert list(table.result_x) == [solve(deck(case)) for case in table.case] == ["1", "BAD"]


@pytest.mark.large
def test_the_table_outlasts_a_start_of_its_own_that_has_failed(tmp_path):
    script = write_script(tmp_path, "import farcall; farcall.Executor(workers=1).submit(abs, -3).result()")
    journal = tmp_path / "run.farcall"
    commands.farcall("run", "--journal", journal, script)
    commands.farcall("run", "--journal", journal, "--backend", "ssh", script, status=1)
    assert [row["result"] for row in farcall.records(journal, "abs")] == [abs(-3)]
    assert "killed" not in commands.farcall("runs", journal).stdout


@pytest.mark.large
def test_a_traceback_names_the_users_file_where_the_worker_has_run_a_copy(tmp_path):
    source = """
        import farcall, model
        open("model.py", "a").write("# The worker cannot use this file any more.")
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            assert ex.submit(model.where).result() != model.where()
            ex.submit(model.fail).exception()
    """
    module = write_script(tmp_path, "def fail(): 1 / 0\ndef where(): return fail.__code__.co_filename\n", "model.py")
    commands.farcall("run", write_script(tmp_path, source), cwd=tmp_path)
    assert f'File "{module}", line 1' in commands.status_of(tmp_path / "run.farcall")["failures"][0]["traceback"]


@pytest.mark.large
def test_a_long_wait_names_the_worker_and_its_silence(tmp_path, monkeypatch):
    monkeypatch.setattr("farcall.driver.status._LONG_WAIT", 0)
    monkeypatch.setattr("farcall.driver.status._SILENT_WORKER", 0)
    journal, gate = tmp_path / "run.farcall", tmp_path / "go"
    words = rf"has been on {re.escape(socket.gethostname())}.* s, and no word of it has come for"
    with farcall.Executor("local", workers=1, journal=journal, progress=False) as ex:
        ex.submit(wait_until, gate.exists, 60)
        try:
            wait_until(lambda: re.search(words, summary_of(str(journal)).waiting), 30)
        finally:
            gate.touch()


@pytest.mark.large
def test_a_lost_task_that_had_an_earlier_checkpoint_is_said_to_go_on_from_it(tmp_path, caplog):
    def stubborn():
        state = farcall.restore(default=None)
        for _ in range(0 if state else 50):
            farcall.checkpoint("saved")
            time.sleep(0.1)
        if (attempts := len(os.listdir(tmp_path))) < 2:
            (tmp_path / str(attempts)).touch()
            os._exit(1)
        return state

    with farcall.Executor("local", workers=1, progress=False) as ex:
        assert ex.submit(stubborn).result() == "saved"
    assert caplog.text.count("it will go on from its checkpoint") == 2
