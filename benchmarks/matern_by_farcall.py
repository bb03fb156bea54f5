"""The kernel is defined in the script, so it travels with its ctypes pointer."""

from pathlib import Path

import farcall

exec(Path(__file__).with_name("matern_kernel.py").read_text())
run(farcall.Executor(workers=2, progress=False), matern)  # noqa: F821
