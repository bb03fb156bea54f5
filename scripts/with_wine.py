"""with_wine.py FOLDER ARGUMENT...: run the Python that windows_environment.sh made, and then end its Wine.

Start it under loopback_only.py.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# A Unix pipe or terminal is not a handle that a Windows program can pass on, so the output goes through a file.
RELAY = """\
import subprocess, sys
with open(sys.argv[1], "ab") as log:
    status = subprocess.call([sys.executable, *sys.argv[2:]], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
sys.exit(status if 0 <= status < 256 else 1)
"""
# Debian's Wine has no preloader. A heap at a random address can then lie where Windows keeps its shared data, and that
# process fails to start, with "WinError 1359".
WINE = ["setarch", "--addr-no-randomize", "wine"]
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def run(python, arguments):
    with tempfile.NamedTemporaryFile() as log:
        relay = subprocess.Popen([*WINE, python, "-c", RELAY, f"Z:{log.name}", *arguments], **QUIET)
        while True:
            try:
                return relay.wait(0.5)
            except subprocess.TimeoutExpired:
                pass
            finally:
                sys.stdout.buffer.write(log.read().replace(b"\r\n", b"\n"))
                sys.stdout.flush()


def main(folder, arguments):
    prefix, home = folder / "prefix", folder / "python"
    # Wine offers to fetch Mono and Gecko, and waits in a debugger after a crash, unless they are turned off.
    os.environ.update(WINEPREFIX=str(prefix), WINEDEBUG="-all", WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=")
    try:
        if not (prefix / "ready").exists():
            subprocess.run([*WINE, "winecfg", "-v", "win10"], check=True, **QUIET)
            subprocess.run(["wineserver", "--wait"], check=True)
            (prefix / "ready").touch()
        # NumPy needs Microsoft's C runtime, and LightGBM its OpenMP runtime. Both come with this Python.
        os.environ["WINEDLLOVERRIDES"] += ";ucrtbase,vcomp140=n,b"
        os.environ["WINEPATH"] = f"Z:{home};Z:{home}/Library/bin"
        return run(home / "python.exe", arguments)
    finally:
        subprocess.run(["wineserver", "--kill"], **QUIET)  # Only that of WINEPREFIX.


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
