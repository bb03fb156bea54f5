import collections
import re
import textwrap

import pytest

from support.processes import run_script

pytestmark = pytest.mark.slow

CELLS = {
    "start": """
        import dataclasses, time
        import farcall

        ex = farcall.Executor(workers=3, journal="notebook.farcall")

        def scale(x):
            return 2 * x

        @dataclasses.dataclass
        class Point:
            x: int
            def size(self):
                return scale(self.x)

        def show():
            point = ex.submit(lambda: Point(5)).result()
            print(list(ex.map(scale, [1, 2])), ex.submit(Point.size, point).result(), type(point) is Point)
    """,
    "first": "show()",
    "new function": """
        def scale(x):
            return 3 * x
        show()
    """,
    "new class": """
        @dataclasses.dataclass
        class Point:
            x: int
            def size(self):
                return -self.x
        show()
    """,
    "background": "naps = ex.options(name='nap').array(time.sleep, [3])",
    "unrelated": "pass",
    "long": """
        def slow(n):
            print("step", n)
            time.sleep(4)
        list(ex.options(name="<b>slow</b>").map(slow, range(2)));
    """,
    "own bar": """
        def draw():
            print("\\r<i>1/2", end="")
            time.sleep(1.5)
            print("\\r<i>2/2")
        ex.submit(draw).result()
    """,
    "end": "ex.shutdown()",
}


def run_cells(folder):
    """What each cell printed, and its displays: as they were when it ended, and as they are at last."""
    from jupyter_client import KernelManager

    printed, displays = collections.defaultdict(str), collections.defaultdict(list)
    cells, latest, when_it_ended = {}, {}, {}

    def receive(message):
        cell, content = cells.get(message["parent_header"].get("msg_id")), message["content"]
        if message["msg_type"] == "stream":
            printed[cell] += content["text"]
        elif message["msg_type"] in ("display_data", "update_display_data"):
            key = content["transient"]["display_id"]
            displays[cell] += [key] * (message["msg_type"] == "display_data")
            latest[key] = content["data"]
            printed["all displays"] += content["data"]["text/html"]
        return cell if content.get("execution_state") == "idle" else None

    manager = KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.start_kernel(cwd=folder)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        for name, source in CELLS.items():
            cells[client.execute(textwrap.dedent(source))] = name
            while receive(client.get_iopub_msg(timeout=60)) != name:
                pass
            while (message := client.get_shell_msg(timeout=60))["msg_type"] != "execute_reply":
                pass
            reply = message["content"]
            assert reply["status"] == "ok", reply
            when_it_ended[name] = [latest[key] for key in displays[name]]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return printed, when_it_ended, {name: [latest[key] for key in displays[name]] for name in CELLS}


def test_a_notebook_on_a_real_kernel(tmp_path_factory, monkeypatch):
    pytest.importorskip("ipykernel")
    folder = tmp_path_factory.mktemp("nb")  # A socket's path must be short.
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(folder / name))
    printed, when_it_ended, displays = run_cells(folder)

    assert printed["first"] == "[2, 4] 10 True\n"
    assert printed["new function"] == "[3, 6] 15 True\n"
    assert printed["new class"] == "[3, 6] -5 True\n"
    assert sorted(printed["long"].splitlines()) == [f"[<b>slow</b>[{n}]] step {n}" for n in range(2)]
    (bars,), (background,) = when_it_ended["long"], displays["background"]
    assert "&lt;b&gt;slow" in bars["text/html"] and "<b>" not in bars["text/html"]
    assert bars["text/plain"].split()[:3] == ["<b>slow</b>", "2/2", "done"] and "\n" not in bars["text/plain"]
    assert background["text/plain"].split()[:3] == ["nap", "1/1", "done"]
    assert "<pre>[draw#0] &lt;i&gt;1/2</pre>" in printed["all displays"] and printed["own bar"] == "[draw#0] <i>2/2\n"
    assert not [display for display in when_it_ended["own bar"] if "1/2" in display["text/plain"]]
    assert displays["start"] == displays["unrelated"] == displays["end"] == []


def test_ipython_points_at_the_line_that_raised(tmp_path):
    pytest.importorskip("IPython")
    source = """
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance(colors="nocolor")
        shell.run_cell("import farcall\\n\\ndef fit(lr):\\n    steps = 10\\n    raise ValueError('diverged')", True)
        shell.run_cell("with farcall.Executor(1) as ex:\\n    ex.submit(fit, 1).result()", True)
    """
    shown = run_script(tmp_path, source, env={"IPYTHONDIR": str(tmp_path)}).stdout
    assert re.findall(r"-> +(\d+) +(.*)", shown)[-1] == ("5", "raise ValueError('diverged')")
