import html.parser
import os
import re
import shutil
import subprocess
import time

import pytest

from farcall.display.report import render
from farcall.work.tally import Tally

from support.journals import edit, trace, write_journal

HOSTILE = '</title></pre></svg><img src=x onerror="document.title=1"><script>document.title=2</script>\x1b[2J'


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self._texts = [], []
        self.feed(source)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._texts.append(data)

    def courses(self, kind):
        return [found["d"] for tag, found in self.elements if tag == "path" and found.get("class") == kind]

    def is_inert(self):
        names = {name for tag, found in self.elements for name in [tag, *found]}
        return not names & {"script", "img", "link", "iframe", "src", "href", "onerror"}


@pytest.fixture
def hostile(tmp_path):
    path = write_journal(
        tmp_path / "run.farcall",
        [Tally(0, HOSTILE, total=2, done=1, failed=1), Tally(1, "<img src=x>", total=1, upstream={0})],
        failures=[(0, 1, 1, HOSTILE, HOSTILE, HOSTILE, HOSTILE, None)],
        batches=[
            (0, "<img src=x>", 100, 1, 1, 0, 1, HOSTILE, 1, 1),
            (0, HOSTILE, 100, 1, 1, 0, 1, "done", 1, 1),
        ],
        output=[(0, HOSTILE, HOSTILE, HOSTILE)],
    )
    edit(path, "UPDATE runs SET script = '<img src=x>', backend = '<img>', python = '<img>', state = '<img>'")
    return path


def test_figures_and_timeline(tmp_path):
    path = write_journal(
        tmp_path / "run.farcall",
        [Tally(0, "load", total=100, done=100), Tally(1, "fit", total=3, done=2, failed=1, upstream={0, 1})],
        batches=[
            (0, "w10", 1000, 0.9, 90, 0, 0, "done", 1000, 2_000_000),
            (0, "w10", 1000.9, 9.1, 10, 0, 0, "done", 500, 0),
            (1, "w2", 1010, 5, 0, 0, 1, "crash", 0, 0),
            (1, "w2", 1015, 5, 3, 1, 0, "done", 0, 0),
            (1, "", None, None, 0, 0, 2, "lost", None, None),
        ],
        failures=[(1, 2, 1, "ValueError", "bad", trace(7, "ValueError: bad"), "w2", None)],
        output=[(1, "fit[0]", "stdout", "loss 0.5\n")],
    )
    page = Page(render(path))
    assert "102 of 103 tasks done 1 failed 3 retried 20 s of work on 2 workers 1.5 kB sent 2 MB" in page.text
    assert "load 100 0 0 10 ms 910 ms 10 s 1.5 kB 2 MB" in page.text
    assert "First: " not in page.text and "Task: fit[2] on w2 Traceback" in page.text
    assert "fit The process crashed w2 1 1" in page.text
    assert "[fit[0]] loss 0.5" in page.text
    assert page.text.index("w2") < page.text.index("w10")
    assert page.courses("busy c0") == ["M0 10h440"]
    assert page.courses("busy c1") == ["M440 10h440"]
    assert page.courses("setback") == ["M660 0v20", ""]
    assert sum("marker-end" in found for _, found in page.elements) == 1


def test_an_empty_run_and_a_cycle(tmp_path):
    assert "No tasks." in render(write_journal(tmp_path / "empty.farcall", []))
    cycle = [Tally(0, "ping", upstream={1}), Tally(1, "pong", upstream={0, 9})]
    assert render(write_journal(tmp_path / "cycle.farcall", cycle)).count("marker-end") == 2


def test_a_tasks_text_stays_text(hostile):
    source = render(hostile)
    page = Page(source)
    assert page.is_inert() and "\x1b" not in source
    assert page.text.count("<script>document.title=2</script>") >= 3


def crowded(path, rows):
    write_journal(path, [])
    numbers = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT {}) INSERT INTO".format
    edit(
        path,
        f"""
        {numbers(10_000)} stages SELECT 1, i, 'stage ' || i, '[' || (i / 2) || ']', {rows // 5000},
            {rows // 10_000}, 0, {rows // 10_000}, 0, 0, 0, '{{}}', 0, 1, 1, 0 FROM n;
        {numbers(rows)} batches SELECT 1, i % 10000, 'node' || (i * 7 % 10000), 1000 + i / 100.0,
            i % 97 / 10.0, 1, 0, i % 50 = 0, iif(i % 50, 'done', 'lost'), 100, 10 FROM n;
        {numbers(rows)} failures SELECT 1, i % 10000, i, 1, 'KeyError', 'key ' || i,
            '  File "job.py", line ' || (i % 1000) || char(10) || 'KeyError: key ' || i, 'node1', NULL FROM n;
        {numbers(rows)} output SELECT 1, 0, 'task ' || i, 'stdout', 'line ' || i FROM n;
        UPDATE output SET text = hex(zeroblob(1000000)) WHERE rowid = 2;
        """,
    )
    return path


@pytest.mark.parametrize("rows", [20_000, pytest.param(10**6, marks=pytest.mark.slow)])
def test_a_crowded_run_gives_a_small_page_quickly(tmp_path, rows):
    path = crowded(tmp_path / "run.farcall", rows)
    began = time.process_time()
    source = render(path)
    assert time.process_time() - began < 40
    assert len(source.encode()) < 500_000
    text = Page(source).text
    assert f"{rows:,} of {2 * rows:,} tasks done" in text and "on 10,000 workers" in text
    assert f"{rows - 20 * rows // 1000:,} more failed for other causes" in text
    assert "[task 0] line 0" in text and f"line {rows - 1}" in text and f"[{rows - 200:,} more" in text


@pytest.mark.slow
def test_in_a_browser(hostile, tmp_path):
    chromium = shutil.which("chromium") or pytest.skip("needs Chromium")
    (tmp_path / "report.html").write_text(render(hostile))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync" + " --no-sandbox" * (os.geteuid() == 0)
    done = subprocess.run(
        [
            chromium,
            *flags.split(),
            f"--user-data-dir={tmp_path / 'profile'}",
            "--enable-logging=stderr",
            "--dump-dom",
            (tmp_path / "report.html").as_uri(),
        ],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    page = Page(done.stdout)
    assert page.is_inert() and "CONSOLE" not in done.stderr
    assert re.search("<title>&lt;img src=x&gt; · farcall</title>", done.stdout)
    sections = [found["id"] for tag, found in page.elements if tag == "section"]
    assert sections == ["stages", "timeline", "durations", "failures", "retries", "output"]
