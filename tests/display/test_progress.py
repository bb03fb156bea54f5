import io
import sys
import types

import pytest

from farcall.display import progress as progress_module
from farcall.display import text
from farcall.display.progress import Progress
from farcall.work.tally import Tally

from support.processes import wait_until, write_script
from support.terminals import Terminal


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """What is shown depends on the time, so time passes only when a test says so."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress_module, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def work(progress, clock, tally, seconds, per_second=4, waiting=""):
    """Finish tasks at a steady rate, with four updates a second."""
    start, done = clock.now, tally.done
    for step in range(int(4 * seconds) + 1):
        clock.now = start + step / 4
        tally.done = done + int(per_second * step / 4)
        tally.running = min(2, tally.pending) if per_second else 0
        progress.update([tally], waiting)


@pytest.mark.parametrize(("setting", "seconds", "shown"), [(None, 4, 0), (False, 100, 0), (True, 1, 2), (None, 6, 2)])
def test_what_each_setting_shows(setting, seconds, shown, clock, capsys):
    progress = Progress(setting)
    work(progress, clock, Tally(0, "fit", total=4 * seconds), seconds)
    progress.close()
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", shown)


def test_a_log_gets_rare_plain_lines_with_the_right_figures(clock, capsys):
    progress = Progress(None)
    work(progress, clock, Tally(0, "fit", total=14400), 3600)
    progress.close()
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "farcall: fit 20/14,400 done, 2 running, 4.0/s, 59 min 55 s left"
    assert lines[-1] == "farcall: fit 14,400/14,400 done, 4.0/s, in 1 h 0 min"
    assert 8 <= len(lines) <= 15


def test_neither_reused_results_nor_a_wait_count_in_the_rate(clock, capsys):
    progress = Progress(None)
    tally = Tally(0, "fit", total=1040, done=1000, reused=1000)
    work(progress, clock, tally, 20, per_second=0, waiting="waiting for a worker with GPU 1")
    work(progress, clock, tally, 10)
    progress.close()
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "farcall: fit 1,000/1,040 done; waiting for a worker with GPU 1"
    assert lines[-1] == "farcall: fit 1,040/1,040 done, 4.0/s, in 10 s"


def test_short_spells_on_an_old_executor_show_nothing(clock, capsys):
    progress, tally = Progress(None), Tally(0, "fit")
    for _ in range(20):
        tally.total += 4
        work(progress, clock, tally, 1)
        clock.now += 1
        progress.update([], "")
    progress.close()
    assert capsys.readouterr() == ("", "")


def test_a_finished_stage_is_shown_once(clock, capsys):
    progress = Progress(True)
    work(progress, clock, Tally(0, "fit", total=4, done=4), 5, per_second=0)
    progress.close()
    assert capsys.readouterr().err == "farcall: fit 4/4 done\n"


def test_stages_that_are_left_out_are_summed(capsys):
    progress = Progress(True)
    tallies = [Tally(n, f"s{n}", total=3, done=1, failed=1, running=int(n == 7000)) for n in range(10_000)]
    progress.update(tallies, "")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("s7000 1/3 done, 1 running, 1 failed; 9,996 more stages 9,996/29,988 done, 9,996 failed")


def test_prints_are_named_and_harmless_whatever_the_setting(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    progress = Progress(False)
    progress.printed("fit[3]", "stdout", "a\n\n\x1b[2J\x1b]0;title\x07b\x08\r\n10%\r99%")
    progress.printed("fit[4]", "stderr", "oh\n")
    assert capsys.readouterr() == ("[fit[3]] a\n[fit[3]] \n[fit[3]] b\\x08\n[fit[3]] 99%\n", "[fit[4]] oh\n")


class Broken(io.StringIO):
    def isatty(self):
        return True

    def write(self, text):
        raise BrokenPipeError


@pytest.mark.parametrize("kind", ["closed", "broken", "missing"])
def test_a_bad_stream_loses_only_its_own_text(kind, monkeypatch):
    bad = {"closed": io.StringIO(), "broken": Broken(), "missing": None}[kind]
    if kind == "closed":
        bad.close()
    good = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stderr", bad)
    monkeypatch.setattr(sys, "stdout", good)
    progress = Progress(True)
    progress.update([Tally(0, "fit", total=2)], "")
    progress.printed("fit[0]", "stderr", "lost\n")
    progress.printed("fit[0]", "stdout", "é\n")
    progress.close()
    assert good.buffer.getvalue() == b"\\xe9\n"


def test_figures():
    durations = [text.duration(s) for s in (0, 2e-5, 0.00099999, 0.99999, 59.99, 3599.9, 90000)]
    assert durations == ["0 s", "20 us", "1 ms", "1 s", "1 min 0 s", "1 h 0 min", "1 d 1 h"]
    assert [text.size(n) for n in (0, 999, 999_999, 2.5e9)] == ["0 B", "999 B", "1 MB", "2.5 GB"]
    assert [text.rate(n) for n in (12345.6, 2, 0.5, 0.001)] == ["12,346/s", "2.0/s", "30.0/min", "3.6/h"]


@pytest.mark.parametrize("columns", [100, 50])
def test_bars_in_a_terminal_never_mix_with_other_output(tmp_path, columns):
    source = """
        import logging, sys
        from farcall.display.progress import Progress
        from farcall.work.tally import Tally

        logging.basicConfig(format="%(message)s")
        progress, other = Progress(True), Progress(True)
        assert "tqdm" not in sys.modules
        tallies = [Tally(n, f"stage{n}", total=40, failed=1) for n in range(50)]
        for n in range(30):
            tallies[0].done, tallies[0].running = n, 2
            progress.update(tallies, "")
            print("own", n, end="", flush=True)
            other.update([Tally(0, "other", total=5)], "")
            print(" line")
            logging.warning("log %d", n)
            progress.printed(f"fit[{n}]", "stdout", "hello\\n")
        progress.update(tallies, "waiting for a GPU")
        sys.stdin.readline()
        progress.close()
        other.close()
        print("hooked" if "write" in vars(sys.stdout) else "the end")
    """
    expected = [line for n in range(30) for line in (f"own {n} line", f"log {n}", f"[fit[{n}]] hello")]
    with Terminal(write_script(tmp_path, source), columns=columns) as terminal:
        live = terminal.read_until("waiting for a GPU")
        assert live[:90] == expected
        assert len(live) <= 90 + 11
        assert "29/40 done" in live[91] and "2 running" in live[91]
        assert ("█" in live[91]) == (columns == 100)
        terminal.type("\n")
        final = terminal.read_until()
    assert final[:90] == expected
    assert [line.split()[0] for line in final[90:] if line] == [
        *[f"stage{n}" for n in range(9)],
        "41",
        "other",
        "the",
    ]


def test_a_real_run_in_a_terminal_and_at_the_prompt(tmp_path):
    source = """
        import readline, time
        import farcall

        ex = farcall.Executor(workers=1, progress=True)
        ex.submit(time.sleep, 1.5).result()
    """
    with Terminal("-i", write_script(tmp_path, source)) as terminal:
        terminal.read_until("0/1 done  1 running")
        terminal.read_until(">>>")
        wait_until(lambda: terminal.read_some()[-1] == ">>>")
        terminal.type("ex.submit(print, 'hi').result(); ex.shutdown(); exit()\n")
        lines = terminal.read_until()
    assert "[print#0] hi" in lines and lines[-1].startswith("print |█") and "1/1 done" in lines[-1]


def test_a_map_that_may_grow_has_no_time_left(clock, capsys):
    progress = Progress(None)
    work(progress, clock, Tally(0, "fit", total=14400, may_grow=True), 10)
    progress.close()
    assert capsys.readouterr().err.splitlines()[0] == "farcall: fit 20/14,400 done, 2 running, 4.0/s"
