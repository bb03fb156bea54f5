"""A client process collects bundles; a worker process activates them, with or without the client's folder."""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from farcall import PackError, UnpackError
from farcall.keys.code import CodeDigests
from farcall.shipping import bundles, snapshots
from farcall.shipping.collecting import Collector
from farcall.shipping.origins import installed_version
from farcall.shipping.placement import activate, locate

from support.processes import run_script, write_script

KEY = "-----BEGIN PRIVATE KEY-----\nbm90IGEga2V5\n-----END PRIVATE KEY-----\n"


def write(folder, files):
    for name, text in files.items():
        write_script(folder, text, name)


def collect(tmp_path, modules, *, before="", files=(), libraries=(), share=False):
    script = f"""
import pickle, sys
from farcall.shipping.collecting import Collector
{before}
collector = Collector({list(files)!r}, workers_share_disk={share})
collector.add({set(modules)!r}, {set(libraries)!r})
open({str(tmp_path / "bundles")!r}, "wb").write(pickle.dumps([bundle.data for bundle in collector.bundles]))
"""
    return run_script(tmp_path / "client", script)


def work(tmp_path, source, *, hide=True):
    if hide:
        shutil.rmtree(tmp_path / "client")
    script = f"""
import pickle, sys, farcall
from farcall.shipping.placement import activate
for data in pickle.loads(open({str(tmp_path / "bundles")!r}, "rb").read()):
    activate(memoryview(data), {str(tmp_path / "scratch")!r})
{source}
"""
    return run_script(tmp_path / "worker", script).stdout.split()


def sent(tmp_path):
    root = next((tmp_path / "scratch").iterdir()) / str(tmp_path / "client").lstrip("/")
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}


def test_a_package_travels_with_what_it_needs_and_nothing_else(tmp_path):
    needed = {
        "lab/__init__.py": "from .model import answer",
        "lab/model.py": """
            import importlib.resources
            def answer():
                from lab.deep import part
                import sibling
                table = importlib.resources.files("lab").joinpath("data/table.txt").read_text()
                return table, part.VALUE, sibling.read()
            """,
        "lab/deep/part.py": "import importlib; VALUE = importlib.import_module('named').VALUE",
        "lab/data/table.txt": "table",
        "named.py": "VALUE = 'part'",
        "sibling.py": """
            import os, pathlib
            HERE = pathlib.Path(__file__).resolve().parent
            def read(name="a"):
                beside = open(os.path.join(os.path.dirname(__file__), "beside.txt")).read()
                return beside + (HERE / "tables" / f"{name}.txt").read_text()
            def save():
                (HERE / "out.txt").write_text("x")
            """,
        "beside.txt": "beside",
        "tables/a.txt": "A",
    }
    unwanted = [
        "unused.py",
        "notes.txt",
        "out.txt",
        "lab/.env",
        "lab/.git/HEAD",
        "lab/env/pyvenv.cfg",
        "lab/id_rsa",
    ]
    write(
        tmp_path / "client",
        {**needed, **dict.fromkeys(unwanted, "x"), "lab/server.pem": KEY, "real.txt": "r"},
    )
    for name, target in {
        "up": "..",
        "loop": ".",
        "settings": ".env",
        "broken": "no",
        "link": "../real.txt",
    }.items():
        (tmp_path / "client" / "lab" / name).symlink_to(target)
    os.mkfifo(tmp_path / "client" / "lab" / "pipe")
    write(tmp_path / "worker", {"lab/__init__.py": "stale", "sibling.py": "stale"})
    collect(tmp_path, ["lab", "json", "pytest", "farcall.errors", "__main__", "absent"])
    assert work(tmp_path, "import lab; print(*lab.answer())") == ["table", "part", "besideA"]
    assert sent(tmp_path) == {*needed, "lab/link"}


def test_path_additions_editable_installs_namespaces_and_zips(tmp_path):
    client = tmp_path / "client"
    write(
        client,
        {
            "extra/added.py": "V = 1",
            "site/project.pth": str(client / "src"),
            "src/by_path/__init__.py": "from importlib.metadata import version; V = version('By.Path')",
            "site/by_path-2.dist-info/METADATA": "Name: by-path\nVersion: 2\n",
            "odd/folder/__init__.py": "V = 3",
            "company/mine/tool.py": "V = 4",
            "company/unused.py": "",
            "target/vendored.py": "",
            "target/vendored-1.dist-info/RECORD": "vendored.py,,",
        },
    )
    with zipfile.ZipFile(client / "code.zip", "w") as archive:
        archive.writestr("zipped.py", "V = 6")
    write(tmp_path / "worker", {"company/theirs.py": "V = 5"})
    before = """
import importlib.util, site
sys.path += ["extra", "code.zip", "target"]
site.addsitedir("site")
class Finder:
    def find_spec(name, path, target=None):
        if name == "by_finder":
            return importlib.util.spec_from_file_location(name, "odd/folder/__init__.py")
sys.meta_path.append(Finder)
"""
    modules = ["added", "by_path", "by_finder", "company.mine.tool", "company.theirs", "zipped"]
    collect(tmp_path, [*modules, "vendored"], before=before)
    source = f"import importlib; print(*(importlib.import_module(name).V for name in {modules}))"
    assert work(tmp_path, source) == list("123456")
    assert not {"company/unused.py", "target/vendored.py"} & sent(tmp_path)


def test_identical_files_are_used_in_place_and_later_edits_do_not_leak_in(tmp_path):
    write(tmp_path / "client", {"lab/__init__.py": "", "lab/late.py": "V = 1"})
    collect(tmp_path, ["lab"])
    late = tmp_path / "client" / "lab" / "late.py"
    source = f"open({str(late)!r}, 'w').write('V = 2'); from lab import late; print(late.V, late.__file__)"
    assert work(tmp_path, source, hide=False) == ["1", str(late)]
    value, file = work(tmp_path, "from lab import late; print(late.V, late.__file__)", hide=False)
    assert value == "1" and file.startswith(str(tmp_path / "scratch"))


def test_a_module_edited_after_import_is_sent_as_it_was_imported(tmp_path):
    write(tmp_path / "client", {"edited.py": "def f(): return 1", "kept.py": "def f(): return 1"})
    before = "import edited, kept; open('edited.py', 'w').write('def f(): return 2')"
    assert not collect(tmp_path, ["edited", "kept"], before=before).stderr
    assert work(tmp_path, "import edited; print(edited.f())") == ["1"]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_own_library_travels_with_those_it_links_to(tmp_path):
    client = tmp_path / "client"
    write(
        client,
        {"a.c": "int b(void); int a(void) { return b() + 1; }", "deps/b.c": "int b(void) { return 41; }"},
    )
    compile_ = ["cc", "-shared", "-fPIC", "-o"]
    subprocess.run([*compile_, "deps/libb.so", "deps/b.c"], cwd=client, check=True)
    subprocess.run([*compile_, "liba.so", "a.c", "-Ldeps", "-lb", "-Wl,-rpath,$ORIGIN/deps"], cwd=client, check=True)
    collect(tmp_path, [], libraries=[str(client / "liba.so"), "libm.so.6"])
    source = f"""
import ctypes
from farcall.packing.relocation import candidates
copy, original = candidates({str(client / "liba.so")!r})
print(ctypes.CDLL(copy).a(), original)
"""
    assert work(tmp_path, source) == ["42", str(client / "liba.so")]


def test_listed_files_are_located(tmp_path):
    files = {
        "in/a.txt": "a",
        "tables/deep/b.txt": "b",
        "tables/.env": "",
        "plugin.py": "import its",
        "its.py": "",
    }
    write(tmp_path / "client", files)
    collect(tmp_path, [], files=["in/a.txt", "tables/", "plugin.py"])
    names = ["a.txt", "./in/a.txt", "tables/deep/b.txt"]
    source = f"import plugin; print(*(farcall.locate(name).read_text() for name in {names}))"
    assert work(tmp_path, source) == ["a", "a", "b"]
    assert sent(tmp_path) == files.keys() - {"tables/.env"}


def test_locate_in_the_sender_and_its_errors(tmp_path, monkeypatch):
    write(tmp_path, {"x/same.txt": "x", "y/same.txt": "y", "tables/t": "", "outside": ""})
    monkeypatch.chdir(tmp_path)
    Collector(["x/same.txt", Path("y/same.txt"), tmp_path / "tables"], workers_share_disk=False)
    monkeypatch.chdir("/")
    assert locate("y/same.txt").read_text() == "y"
    assert locate("tables/t") == locate(tmp_path / "tables" / "t") == tmp_path / "tables" / "t"
    with pytest.raises(FileNotFoundError, match="fits 2 entries"):
        locate("same.txt")
    for name in "other", "tables/none", "tables/../outside":
        with pytest.raises(FileNotFoundError, match=r"Listed: .*'x/same\.txt'"):
            locate(name)


@pytest.mark.parametrize(
    ("files", "error", "message"),
    [
        (["missing"], FileNotFoundError, "does not exist"),
        ([""], FileNotFoundError, "does not exist"),
        ([3], TypeError, "takes paths"),
        (3, TypeError, "list of paths"),
        (["env"], ValueError, "virtual environments"),
        (["pipe"], ValueError, "neither"),
        (["key.txt"], PackError, "private key"),
    ],
)
def test_bad_files_are_refused_at_once(tmp_path, monkeypatch, files, error, message):
    write(tmp_path, {"env/pyvenv.cfg": "", "key.txt": KEY})
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        Collector(files, workers_share_disk=False)


def test_an_oversized_package_is_refused_by_name_unless_the_disk_is_shared(tmp_path, monkeypatch):
    write(tmp_path / "client", {"heavy/__init__.py": "V = 1", "heavy/weights.bin": ""})
    os.truncate(tmp_path / "client" / "heavy" / "weights.bin", snapshots.SIZE_LIMIT + 1)
    monkeypatch.syspath_prepend(tmp_path / "client")
    collector = Collector([], workers_share_disk=False)
    for _ in range(2):
        with pytest.raises(PackError, match=r"package heavy.*100 MiB.*weights\.bin"):
            collector.add({"heavy"}, set())
    assert not collector.bundles
    collect(tmp_path, ["heavy"], share=True)
    assert (tmp_path / "bundles").stat().st_size < 2000
    assert work(tmp_path, "import heavy; print(heavy.V)", hide=False) == ["1"]


def test_a_package_that_is_the_working_folder_sends_only_code(tmp_path):
    write(tmp_path / "client", {"__init__.py": "", "part.py": "V = 1", "results.csv": ""})
    collect(tmp_path, ["client.part"], before="sys.path.append('..')")
    assert work(tmp_path, "import client.part; print(client.part.V)") == ["1"]
    assert "results.csv" not in sent(tmp_path)


@pytest.mark.parametrize(("tree", "path"), [("t", "/../../out"), ("t", "../../out"), ("..", "/out")])
def test_a_bundle_cannot_write_outside_its_folder(tmp_path, tree, path):
    data = bundles.encode(bundles.Layout.empty(tree), [bundles.File(path, b"x")])
    with pytest.raises(UnpackError, match="a bundle names"):
        activate(data, str(tmp_path / "a" / "b"))
    assert not os.listdir(tmp_path)


def test_a_truncated_bundle_is_refused(tmp_path):
    data = bundles.encode(bundles.Layout.empty("t"), [bundles.File("/file", b"content")])
    for end in 3, 20, -1:
        with pytest.raises(UnpackError):
            activate(data[:end], str(tmp_path))


def test_installed_modules_give_a_version_and_no_bundle():
    collector = Collector([], workers_share_disk=False)
    collector.add({"json", "pytest", "builtins", "os.path", "farcall.packing"}, {"libm.so.6"})
    assert collector.bundles == []
    code = CodeDigests(collector)
    assert code.of_module("pytest") == code.of_module("json:loads") == b""
    assert installed_version("_pytest.main") == f"pytest {pytest.__version__}"
    assert installed_version("no_such_module") is None
