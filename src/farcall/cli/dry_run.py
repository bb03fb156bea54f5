"""`farcall run --dry-run`, which lets the script go as far as recorded results take it, and says what would run.

A task that would run never ends, so the script sees nothing that it could not see in a real run. Sooner or later it
waits for such a task. It may do so in any library's way, so a thread watches for the wait, and then ends the process.
"""

import atexit
import os
import sys
import threading
import time
import traceback
from types import FrameType

from ..api.dry_run import DryRun
from ..api.executor import Executor
from ..display import forecast, text

_SECONDS_BETWEEN_LOOKS = 0.1
# For so many looks nothing must have happened: if the script waits for something, and if it only seems to do nothing.
_LOOKS_AT_A_WAIT, _LOOKS_AT_SILENCE = 4, 100
_BUSY_SHARE = 0.1
# The modules in which a script waits for futures without a lock of `threading`.
_EVENT_LOOPS = "asyncio.base_events", "joblib.parallel"


class DryScript:
    """This makes the executors of a script dry, and prints the forecast once: when the script ends or cannot go on."""

    def __init__(self) -> None:
        self._pid, self._output, self._printing = os.getpid(), sys.stdout, threading.Lock()
        DryRun.take_over()
        atexit.register(self._at_exit)  # Before any executor's, and so it runs after those.
        threading.Thread(target=self._watch, name="farcall-dry-run", daemon=True).start()

    def _watch(self) -> None:
        quiet_looks, last = 0, None
        while True:
            used = time.process_time()
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            is_busy = time.process_time() - used > _BUSY_SHARE * _SECONDS_BETWEEN_LOOKS
            runs, modules = DryRun.opened[:], [frame.f_globals.get("__name__") for frame in _frames_of_the_script()]
            is_blocked = modules[:1] == ["threading"]
            waits_for_farcall = is_blocked and any(str(name).startswith("farcall.api.") for name in modules)
            progress = [run.driver.journal.progress for run in runs]
            is_stuck = any(run.is_stuck for run in runs) and not any(run.is_at_work for run in runs)
            is_quiet = is_stuck and progress == last and (waits_for_farcall or not is_busy)
            quiet_looks, last = quiet_looks + 1 if is_quiet else 0, progress
            is_waiting = is_blocked or any(name in modules for name in _EVENT_LOOPS)
            if quiet_looks >= (_LOOKS_AT_A_WAIT if is_waiting else _LOOKS_AT_SILENCE):
                self._stop(is_waiting)

    def _stop(self, is_waiting: bool) -> None:
        """End the process as a kill would. A handler of the script could take an exception for a task's failure."""
        frames, status = _frames_of_the_script(), 2
        try:
            exits = (frame for frame in frames if frame.f_code is Executor.__exit__.__code__)
            error = next((frame.f_locals["error"] for frame in exits), None)
            if error:
                traceback.print_exception(error)
            has_failed = bool(error) or hasattr(sys, "last_value")
            self._print(_where(frames, is_waiting), has_failed=has_failed)
            status = int(has_failed)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._print("The script has ended.", has_failed=hasattr(sys, "last_value"))

    def _print(self, ending: str, *, has_failed: bool) -> None:
        self._printing.acquire()  # For good: whoever comes second waits for the process to end.
        parts = []
        for run in DryRun.opened:
            if stages := run.forecast():
                journal = text.harmless(os.fspath(run.journal_path or "no journal"))
                parts.append(f"Dry run with {journal}\n\n{forecast.as_text(stages)}")
        if has_failed:
            ending = "The script has raised an exception, so its later tasks are not counted."
        sys.stdout.flush()
        print("", "\n\n".join([*(parts or ["The script has submitted no task."]), ending]), sep="\n", file=self._output)
        self._output.flush()


def _frames_of_the_script() -> list[FrameType]:
    """Return the frames of the main thread, from the innermost on."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _where(frames: list[FrameType], is_waiting: bool) -> str:
    script = vars(sys.modules["__main__"])
    if not (own := [frame for frame in frames if frame.f_globals is script]):
        return "The script has come to its end, where it waits for these tasks."
    doing = "waits" if is_waiting else "has been idle for 10 s, and may be waiting"
    place = f"{text.harmless(os.path.basename(own[0].f_code.co_filename))}, line {own[0].f_lineno}"
    return f"Stopped at {place}, where the script {doing} for a task that would run. Later tasks are not counted."
