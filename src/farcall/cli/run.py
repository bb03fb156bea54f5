"""This is `farcall run`, which runs a script as the real `__main__`.

`runpy.run_path` will not do: it takes the module away when the script's last line has run, while threads and
exit handlers may still pickle its functions.
"""

import builtins
import contextlib
import importlib.machinery
import logging
import os
import sys
import types

from ..display.text import harmless
from ..integrations.install import install
from ..remote import launches


def run(script: str, arguments: list[str], backend: str | None, journal: str | None, *, is_dry: bool) -> int:
    path = os.path.join(os.getcwd(), script)
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        print(f"farcall: cannot open the script {harmless(script)}: {error.strerror}", file=sys.stderr)
        return 2
    if backend:
        os.environ["FARCALL_BACKEND"] = backend
    if journal:
        os.environ["FARCALL_JOURNAL"] = os.path.abspath(os.path.expanduser(journal))
    is_detached = bool(journal and _prints_to_the_log(journal))
    if is_detached and logging.lastResort:
        logging.lastResort.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    install()
    if is_dry:
        from .dry_run import DryScript

        DryScript()
    sys.argv[:] = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        assert error.__traceback__
        if isinstance(error, KeyboardInterrupt) and is_detached and journal and _was_asked_to_stop(journal):
            sys.excepthook = lambda *_: logging.getLogger("farcall").warning("the script was stopped on request")
        else:
            _report_from(error.__traceback__.tb_next)
        raise
    return 0


def _prints_to_the_log(journal: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.fstat(2), os.stat(launches.log_of(journal)))
    return False


def _was_asked_to_stop(journal: str) -> bool:
    launch = launches.read_launch(journal)
    return bool(launch and launch.stop and launch.pid == os.getpid())


def _report_from(scripts_frames: types.TracebackType | None) -> None:
    """Keep the command's own frames out of the traceback that Python is about to print."""
    hook = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, _: object) -> None:
        sys.excepthook = hook
        hook(kind, error.with_traceback(scripts_frames), scripts_frames)

    sys.excepthook = report
