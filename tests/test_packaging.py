"""What a user installs runs the main example from outside the checkout."""

import shutil
import subprocess
import sysconfig
import venv

import pytest

from support.processes import ROOT, run_python

pytestmark = pytest.mark.slow


def wheel(folder):
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("farcall-*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_example(tmp_path, source):
    pytest.importorskip("numba")
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    (site,) = (tmp_path / "env").glob("lib/python*/site-packages")
    run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source(tmp_path))
    # The dependencies come from this environment. Its own link to the checkout is not followed from a .pth file.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(ROOT / "examples" / "matern.py", tmp_path)

    def run(*args):
        return subprocess.run([python, *args], cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert run("-c", "import farcall; print(farcall.__file__)").startswith(str(site))
    assert (site / "farcall" / "py.typed").exists()
    assert "600 x 600" in run("matern.py")
    assert "usage" in run(site / "bin" / "farcall", "--help")
