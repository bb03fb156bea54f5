"""The progress bars that tasks draw for themselves."""

import io
import random
import types

import pytest
from tqdm import tqdm

from farcall.display.task_bars import TaskBars
from farcall.protocol.batches import Report
from farcall.protocol.pipes import BARS, ROW_MARK
from farcall.worker.supervisor import reporting
from farcall.worker.supervisor.output import Output

from support.commands import farcall
from support.processes import write_script
from support.terminals import Terminal


def texts(entries, stream):
    return [(entry.row, entry.text) for entry in entries if entry.stream == stream]


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
@pytest.mark.parametrize("form", ["\r{}", "{}\r"])
def test_a_redrawn_line_is_reported_in_its_latest_state_until_it_ends(stream, form):
    output = Output()
    output.add(stream, (ROW_MARK.format(3) + form.format("1/9") + form.format("2/9")).encode())
    assert output.has_news() and texts(output.take(final=False), BARS) == [(3, "2/9\n")]
    assert not output.has_news()
    output.add(stream, f"{form.format('9/9')}\n".encode())
    entries = output.take(final=False)
    assert texts(entries, BARS) == [(3, "\n")] and "9/9" in texts(entries, stream)[0][1]


def test_a_bar_belongs_to_the_task_that_draws_it():
    output = Output()
    output.add("stderr", f"{ROW_MARK.format(0)}\rfirst{ROW_MARK.format(1)}\rsecond".encode())
    entries = output.take(final=False)
    assert texts(entries, "stderr") == [(0, "\rfirst")] and texts(entries, BARS) == [(1, "second\n")]


def test_nested_bars_are_no_lines():
    output, file = Output(), io.StringIO()
    options = {"file": file, "mininterval": 0, "miniters": 1, "bar_format": "{desc} {n}"}
    with tqdm(desc="epoch", **options) as outer, tqdm(desc="step", leave=False, **options) as inner:
        outer.update()
        for _ in range(50):
            inner.update()
        output.add("stderr", (drawn := file.getvalue()).encode())
        assert [(entry.stream, entry.text) for entry in output.take(final=False)] == [(BARS, "epoch 1\nstep 50\n")]
    output.add("stderr", file.getvalue().removeprefix(drawn).encode())
    assert [(entry.stream, entry.text) for entry in output.take(final=False)] == [
        ("stderr", "\repoch 1\n"),
        (BARS, "\n"),
    ]


def test_no_report_falls_between_the_writes_of_a_nested_bar(monkeypatch):
    clock, sent = types.SimpleNamespace(now=0.0), []
    monkeypatch.setattr(reporting, "time", types.SimpleNamespace(monotonic=lambda: clock.now, time=float))
    order = types.SimpleNamespace(watched=0, has_rate=False)
    process = types.SimpleNamespace(row=0, pid=1, peak=0)
    reporter = reporting.Reporter(
        order, process, "", lambda data: sent.extend(Report.decode(data).output), reporting.Output(), "", ""
    )
    for written in "\router", *("\n", "\rinner", "\x1b[A") * 30, "\router done\n", *[""] * 20:
        clock.now += 0.07
        reporter.output.add("stderr", written.encode())
        reporter.tick(None)
    assert texts(sent, "stderr") == [(None, "\router done\n")] and (None, "outer\ninner\n") in texts(sent, BARS)


@pytest.mark.parametrize(
    ("step", "has_reports"), [(b"\r" + b"#" * 99, True), (b"\r" + b"#" * 99, False), (b"." * 100, True)]
)
def test_an_endless_line_costs_no_later_one(step, has_reports):
    output, entries = Output(), []
    for _ in range(40):
        output.add("stderr", step * 600)
        if has_reports and output.has_news():
            entries += output.take(final=False)
    output.add("stderr", b"\ndiverged\n")
    printed = "".join(text for _, text in texts([*entries, *output.take(final=True)], "stderr"))
    assert printed.endswith("\ndiverged\n") and "left out" not in printed


def test_standard_output_stays_as_it_was_printed():
    chance = random.Random(0)
    printed = "".join(chance.choices(["\r", "\n", "\x1b[A", "é", "a,b"], k=5000)) + "\rbar é" * 400_000
    output, entries, data = Output(), [], printed.encode()
    for start in range(0, len(data), 60_001):
        output.add("stdout", data[start : start + 60_001])
        entries += output.take(final=False)
    once = {entry.number: entry for entry in [*entries, *output.take(final=True)]}.values()
    assert "".join(text for _, text in texts(once, "stdout")) == printed
    assert max(len(entry.text) for entry in once) < 1.1 * (1 << 20)


def test_a_log_gets_ever_rarer_lines_and_a_lost_task_none():
    bars, logged = TaskBars(), []
    for second in range(100):
        bars.note("fit[0]", f"\x1b[31m{second}%\n", second)
        logged += bars.take_log_lines(second)
    assert logged == ["[fit[0]] 2%", "[fit[0]] 12%", "[fit[0]] 32%", "[fit[0]] 72%"]
    for task in range(1, 5):
        bars.note(f"fit[{task}]", "0%\n", 120)
    bars.forget_silent(120)
    assert bars.lines(3) == ["[fit[1]] 0%", "[fit[2]] 0%", "and 2 more bars"]


@pytest.mark.slow
def test_a_bar_moves_in_a_terminal_and_only_its_last_form_stays(tmp_path):
    source = """
        import os, time, farcall
        from tqdm import tqdm

        def train():
            for step in tqdm(range(3), mininterval=0, bar_format="epoch {n}/{total}"):
                while step and not os.path.exists(f"go{step}"):
                    time.sleep(0.02)

        with farcall.Executor(workers=1, progress=False, journal="job.farcall") as ex:
            ex.submit(train).result()
    """
    with Terminal(write_script(tmp_path, source), cwd=tmp_path) as terminal:
        for step in 1, 2:
            assert list(filter(None, terminal.read_until(f"{step}/3"))) == [f"[train#0] epoch {step}/3"]
            (tmp_path / f"go{step}").touch()
        assert terminal.read_until() == ["[train#0] epoch 3/3"]
    assert farcall("logs", "job.farcall", cwd=tmp_path).stdout == "[train#0] epoch 3/3\n"
