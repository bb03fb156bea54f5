"""The code for macOS, run on Linux in a mount namespace whose /proc is empty."""

import os
import shutil
import subprocess
import sys

import pytest

from support.processes import ROOT, write_script

pytestmark = pytest.mark.root

TESTS = "killed_client or timeout_stops or crashing_task or cancel_stops or shutdown_leaves or a_journal_resumes"


def test_processes_are_found_and_ended_and_a_journal_resumes(tmp_path):
    (real := tmp_path / "proc").mkdir()
    mount = shutil.which("mount")
    # Unlike those of macOS, these two programs need it themselves.
    for name in "ps", "mount":
        inner = f'{mount} --rbind {real} /proc; exec {shutil.which(name)} "$@"'
        lines = f"""#!/bin/sh\necho {name} >> {tmp_path}/used\nexec unshare --mount sh -c '{inner}' - "$@"\n"""
        write_script(tmp_path, lines, f"bin/{name}").chmod(0o755)
    hide = f'{mount} --rbind /proc {real}; {mount} -t tmpfs none /proc; exec "$@"'
    files = "tests/system/test_any_system.py", "tests/backends/test_local.py"
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", hide, "-", sys.executable, "-m", "pytest", "-q", *files, "-k", TESTS],
        cwd=ROOT,
        env=os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert "6 passed" in done.stdout and not done.returncode, done.stdout + done.stderr
    assert set((tmp_path / "used").read_text().split()) == {"ps", "mount"}
