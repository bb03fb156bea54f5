import io
import os
import pickle
import pickletools
import subprocess
import sys
import zipfile

import pytest

import farcall
from farcall.shipping import runtime

from support.processes import run_python, write_script

LOAD = """
import pickle, sys
{before}
assert pickle.loads(open(sys.argv[1], "rb").read()) is None
import farcall
assert farcall.loads(farcall.dumps(lambda: 7))() == 7
print(farcall.__file__)
"""


@pytest.fixture
def payload(tmp_path):
    (tmp_path / "temp").mkdir()
    (tmp_path / "installer").write_bytes(pickle.dumps(runtime.installer()))
    return tmp_path / "installer"


def load_without_packages(payload, before=""):
    env = {"TMPDIR": str(payload.parent / "temp"), "PYTHONPATH": ""}
    return run_python("-S", "-c", LOAD.format(before=before), payload, env=env, cwd=payload.parent).stdout.strip()


def test_archive_has_only_source_and_no_timestamps():
    entries = zipfile.ZipFile(io.BytesIO(runtime.archive())).infolist()
    names = {entry.filename for entry in entries}
    assert {"farcall/errors.py", "farcall/shipping/placement.py", "cloudpickle/__init__.py"} <= names
    assert not [name for name in names if not name.endswith(".py")]
    assert {entry.date_time for entry in entries} == {(1980, 1, 1, 0, 0, 0)}


def test_installer_names_nothing_but_exec():
    operations = pickletools.genops(pickle.dumps(runtime.installer(), 3))
    assert [argument for operation, argument, _ in operations if operation.name == "GLOBAL"] == ["builtins exec"]


def test_installer_does_nothing_where_farcall_is_identical(payload):
    done = run_python("-c", LOAD.format(before=""), payload, env={"TMPDIR": str(payload.parent / "temp")})
    assert done.stdout.strip() == farcall.__file__
    assert not os.listdir(payload.parent / "temp")


def test_concurrent_processes_share_one_folder(payload):
    command = [sys.executable, "-S", "-c", LOAD.format(before=""), payload]
    env = {"TMPDIR": str(payload.parent / "temp")}
    processes = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    places = {process.communicate(timeout=60)[0].strip() for process in processes}
    (folder,) = (payload.parent / "temp").glob("*/*")
    assert places == {str(folder / "farcall" / "__init__.py")}
    assert folder.name == runtime.digest()


def test_another_version_is_replaced_although_imported(payload):
    (payload.parent / "farcall").mkdir()
    (payload.parent / "farcall" / "__init__.py").write_text("__version__ = '0.0.1'")
    assert runtime.digest() in load_without_packages(payload, "import farcall")


def test_a_folder_that_others_can_write_is_not_used(payload):
    planted = payload.parent / "temp" / f"farcall-runtime-{os.getuid()}"
    planted.mkdir()
    planted.chmod(0o777)
    assert not load_without_packages(payload).startswith(f"{planted}/")


def test_a_half_emptied_folder_is_not_used(payload):
    first = load_without_packages(payload)
    os.remove(os.path.join(os.path.dirname(first), "errors.py"))
    assert load_without_packages(payload) != first


def test_a_worker_without_the_clients_dependencies_can_import_every_name(payload):
    source = """
        import pickle, sys
        pickle.load(open(sys.argv[1], "rb"))
        from farcall import *
        def annotated(ex: Executor | None, runs: Array[int]): pass
        Executor()
    """
    done = run_python(
        "-S", write_script(payload.parent, source), payload, env={"TMPDIR": str(payload.parent)}, check=False
    )
    assert done.stderr.endswith("farcall.Executor needs the package xxhash\n")
