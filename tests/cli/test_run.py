import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import run_python, write_script

LOOK_AROUND = """
    import atexit, multiprocessing, pickle, sys
    import neighbour

    def double(x: int):
        return 2 * x

    if __name__ == "__main__":
        print(sys.argv, sys.path, __file__, __spec__, __package__, type(__loader__), sorted(globals()))
        print(double.__annotations__, vars(sys.modules["__main__"]) is globals())
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.map(double, [1, 2]))
        atexit.register(lambda: print(pickle.loads(pickle.dumps(double)) is double))
"""
SCRIPTS = {
    "look around": LOOK_AROUND,
    "exit code": "raise SystemExit(7)",
    "exit message": "raise SystemExit('no input')",
    "exception": "def f():\n    try: 1 / 0\n    except Exception as e: raise KeyError(3) from e\nf()",
    "own error": "import farcall\nraise farcall.BackendError('away')",
    "syntax": "x = (1,\ny = = 2",
    "interrupt": "raise KeyboardInterrupt",
    "own hook": "import sys\nsys.excepthook = lambda k, e, tb: print(k, tb.tb_lineno, tb.tb_next)\n1 / 0",
}


@pytest.mark.parametrize("case", SCRIPTS)
def test_a_script_runs_as_under_plain_python(tmp_path, case):
    write_script(tmp_path, SCRIPTS[case], "code/job.py")
    write_script(tmp_path, "", "code/neighbour.py")
    words = "code/job.py", "--", "--backend", "x", "-h", "--", "", "--version"
    plain = run_python(*words, cwd=tmp_path, check=False)
    ours = run_python("-m", "farcall", "run", *words, cwd=tmp_path, check=False)
    assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, plain.stderr)
    assert case != "look around" or plain.stdout.endswith("[2, 4]\nTrue\n")


def test_the_command_installs_hooks_and_sets_defaults(tmp_path):
    source = """
        import ctypes, ctypes.util, os, pickle
        import farcall

        cos = ctypes.CDLL(ctypes.util.find_library("m")).cos
        cos.argtypes, cos.restype = [ctypes.c_double], ctypes.c_double
        os.chdir("/")
        with farcall.Executor() as ex:
            print(pickle.loads(pickle.dumps(cos))(0), ex.submit(abs, -2).result(), end=" ")
        print(os.environ["FARCALL_BACKEND"])
    """
    command = Path(sys.executable).with_name("farcall")
    words = ["run", "--backend", "local", "--journal=job.farcall", write_script(tmp_path, source)]
    done = subprocess.run([command, *words], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "1.0 2 local\n"), done.stderr
    status = json.loads(run_python("-m", "farcall", "status", "--json", tmp_path / "job.farcall").stdout)
    assert (status["state"], status["done"]) == ("finished", 1)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "COMMAND"),
        (["run"], "name the script"),
        (["run", "absent.py"], "cannot open the script absent.py"),
        (["doctor", "--timeout", "nan"], "not between"),
    ],
)
def test_bad_usage(tmp_path, words, complaint):
    done = run_python("-m", "farcall", *words, cwd=tmp_path, check=False)
    assert done.returncode == 2 and complaint in done.stderr and "Traceback" not in done.stderr
