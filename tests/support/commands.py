"""The `farcall` command, in processes of its own."""

import json
import subprocess
import sys

from .processes import run_python

# Its tasks from the third on wait for the file "go". Each notes in "ran" that it has ended.
GATED_JOB = """
    import os, sys, time, farcall

    def step(n, folder):
        print("working on", n)
        while n >= 2 and not os.path.exists(f"{folder}/go"):
            time.sleep(0.05)
        with open(f"{folder}/ran", "a") as file:
            file.write(f"{n}\\n")
        return n * n

    print("arguments", sys.argv[1:])
    with farcall.Executor(workers=1) as ex:
        results = [ex.submit(step, n, os.getcwd()).result() for n in range(4)]
    print("results", results)
"""


def farcall(*words, cwd=None, status=0, env=None):
    done = run_python("-m", "farcall", *words, cwd=cwd, env=env, check=False)
    assert done.returncode == status, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert status != 2 or "Traceback" not in done.stderr, done.stderr
    return done


def start_farcall(*words, cwd=None):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-m", "farcall", *map(str, words)]
    return subprocess.Popen(command, cwd=cwd, text=True, start_new_session=True, **pipes)


def read_until(stream, words):
    text = ""
    while words not in text:
        text += (line := stream.readline())
        assert line, f"the output ended without {words!r}:\n{text}"
    return text


def status_of(address, cwd=None):
    return json.loads(farcall("status", "--json", address, cwd=cwd).stdout)
