"""Tasks that share a process, with a journal: what they used counts, and a kill costs only those under way."""

import contextlib
import sys

import psutil
import pytest

from support import web_service
from support.processes import wait_until
from support.projects import GO, Project

pytestmark = pytest.mark.slow


@pytest.fixture(params=["kernel", pytest.param("python", marks=pytest.mark.large)])
def project(tmp_path, request):
    made = Project(tmp_path / "project")
    made.variables["FARCALL_WATCH"] = request.param
    return made


# Task 0 ends while the others are halfway through their files.
CONVERT = """
import asyncio

async def convert(number):
    ran("convert", number)
    text = Path(f"in{number}.txt").read_text()
    with open(f"out{number}.txt", "w") as file:
        print(text, end="", file=file, flush=True)
        await asyncio.sleep(0.2 if number else 0.1)
        file.write(text)
    return text
"""


def test_what_concurrent_tasks_read_and_wrote_counts(project):
    def go():
        return project.go(CONVERT, "list(ex.options(concurrency=3).map(convert, range(3)))")

    for number, text in enumerate("abc"):
        project.write(f"in{number}.txt", text)
    assert go().value == ["a", "b", "c"]
    assert go().ran == []
    project.write("in1.txt", "new")
    assert go().value == ["a", "new", "c"]
    project.write("out2.txt", "spoilt")
    assert "convert 2" in go().ran and project.read("out2.txt") == "cc"
    assert go().ran == []


@pytest.mark.large
def test_a_file_counts_only_for_the_tasks_that_ran_when_it_was_written(project):
    definitions = """
def save(number):
    ran(number)
    time.sleep(0.05)
    Path(f"part{number}").write_text("x")
    os.rename(f"part{number}", f"out{number}.txt")
"""
    body = "[list(ex.options(concurrency=4).map(save, numbers)) for numbers in (range(4), range(4, 8))]"
    project.go(definitions, body)
    assert project.go(definitions, body).ran == []
    (project.folder / "out6.txt").unlink()
    ran = project.go(definitions, body).ran
    assert "6" in ran and set(ran) <= set("4567") and project.read("out6.txt") == "x"


@pytest.mark.large
def test_tasks_that_end_while_others_are_amid_their_files_are_all_reused(project):
    definitions = """
def save(number):
    ran(number)
    os.makedirs("out", exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, open(f"out/{number}.part", "w") as file:
        Path(folder, "draft").write_text("x")
        for _ in range(3):
            print(number, file=file, flush=True)
            time.sleep(number % 7 / 500)
    os.rename(f"out/{number}.part", f"out/{number}")
"""
    body = "len(list(ex.options(concurrency=20).map(save, range(100))))"
    script = project.script(definitions, body).replace("progress=", "initializer=Path('in.txt').exists, progress=")
    assert len(project.run(script).ran) == 100
    assert project.run(script).ran == []
    project.write("out/50", "spoilt")
    assert "50" in project.run(script).ran and project.read("out/50") == "50\n" * 3
    assert project.run(script).ran == []


@pytest.mark.large
def test_an_overwritten_file_is_restored_whichever_task_wrote_it(project):
    definitions = """
def prepare(number):
    time.sleep(0.1)
    Path(f"data{number}.txt").write_text("raw")
    time.sleep(0.1)

def solve():
    return [Path(f"data{number}.txt").read_text() for number in range(4)] + [VERSION]

def tidy():
    for number in range(4):
        Path(f"data{number}.txt").write_text("tidied")

def pipeline(ex):
    solved = ex.options(after=ex.options(concurrency=4).array(prepare, range(4))).submit(solve)
    ex.options(after=solved).submit(tidy).result()
    return solved.result()
"""
    for version in 1, 2:
        assert project.go(f"VERSION = {version}\n{definitions}", "pipeline(ex)").value == ["raw"] * 4 + [version]


@pytest.mark.large
def test_a_checkpoint_is_dropped_when_a_file_that_led_to_it_changes(project):
    definitions = """
def work(_):
    text = farcall.restore() or Path("in.txt").read_text()
    if not os.path.exists(GO):
        time.sleep(1.1)
        farcall.checkpoint(f"saved {text}")
        raise ConnectionError
    return text
"""
    body = "[str(x) for x in ex.options(concurrency=2, return_exceptions=True).map(work, range(int(sys.argv[1]), 2))]"
    project.write("in.txt", "old")
    project.run(project.script(definitions, body), 0)
    project.write(GO, "")
    assert project.run(project.script(definitions, body), 1).value == ["saved old"]
    project.write("in.txt", "new")
    assert project.run(project.script(definitions, body), 0).value == ["new", "new"]


CALLS = """
import asyncio

async def call(number):
    reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
    writer.write(f"GET /{number} HTTP/1.0\\r\\n\\r\\n".encode())
    head, _, body = (await reader.read()).partition(b"\\r\\n\\r\\n")
    writer.close()
    assert b" 200 " in head, head
    return int(body)
"""


def memory_of(process):
    """The bytes that a script and all that it has started hold together. A watcher is nobody's child."""
    mark, total = process.cwd(), 0
    for each in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if each.environ().get("FARCALL_SCRATCH", "").startswith(mark):
                total += each.memory_full_info().pss
    return total


@pytest.mark.skipif(sys.platform != "linux", reason="it measures proportional set sizes")
def test_2000_calls_run_200_at_once_in_little_memory_and_resume_after_a_kill(tmp_path):
    project = Project(tmp_path / "project")
    # The service counts arrivals, which the network can bring closer together than the starts were.
    with web_service.running(seconds=0.5, most_at_once=200, most_in_a_second=550, holds_after=1000) as port:
        body = 'list(ex.options(concurrency=200, rate="500/s").map(call, range(2000)))'
        script = project.script(f"PORT = {port}\n{CALLS}", body, workers=2)
        with project.start(script) as process:
            wait_until(lambda: web_service.report_of(port)["calls"] == 1200, 90)
            memory = memory_of(psutil.Process(process.pid))
        wait_until(lambda: not web_service.report_of(port, "release")["at_once"])
        assert project.run(script).value == [number**2 for number in range(2000)]
        report = web_service.report_of(port)
    assert (report["refused"], report["most_at_once"]) == (0, 200)
    assert 2000 < report["calls"] <= 2200
    assert 20e6 < memory < 200e6
