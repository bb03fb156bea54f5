"""The process that stands in for a keeper on the login node, only until it has queued the script's first job."""

import contextlib
import math
import os
import shlex
import shutil
import sys
import time
from pathlib import Path

from ...backends.base import Settings
from ...backends.common.pool.dialect import JobState, Obstacle, Refused, SiteDialect
from ...backends.common.pool.options import PoolOptions, read_options
from ...backends.common.pool.script import write_script
from ...backends.common.pool.shapes import Shape
from ...backends.common.pool.site_backend import SiteBackend
from ...backends.common.pool.site_shapes import SiteShapes
from ...backends.connecting import backend_class, is_batch_scheduler, scheme_of
from ...backends.sites.site import site_for_backend
from ...errors import BackendError, FarcallError, ResourceError
from ...system.private import make_private_folder
from .. import launches
from .chain import JobChain, ScriptPlan

_MEMORY = 4 << 30
_LIFETIME = 86400
# A scheduler may take a job that it will never start, and say so in its list a moment later.
_PAUSES_BETWEEN_LOOKS = 0.5, 1, 1.5


def main(journal: str, backend: str, words: list[str]) -> int:
    """Queue a job that runs `farcall run WORDS`, with the options of a back end or a site."""
    try:
        _submit(journal, *_scheduler_of(backend, script=words[words.index("--") + 1]), words)
    except (FarcallError, Refused, OSError, TypeError, ValueError) as error:
        reason = f"the script's job was not submitted: {error}"
        print(f"farcall: {reason}", file=sys.stderr)
        launches.note_end(journal, 2, reason)
        return 2
    launches.note(journal, is_kept=False)
    return 0


def _scheduler_of(backend: str, script: str) -> tuple[type[SiteDialect], PoolOptions]:
    site = site_for_backend(backend, script)
    url = next(filter(is_batch_scheduler, site.backends if site else [backend]))
    kind = backend_class(scheme_of(url))
    assert issubclass(kind, SiteBackend)
    keywords = site.keywords() if site else {}
    given = {name: value for name, value in keywords.items() if name in kind.options_for(url)}
    settings = Settings(url, run="", folder=Path(), workers=None, resources={}, options=given)
    return kind.speaks, read_options(settings, kind.speaks)


def _submit(journal: str, speaks: type[SiteDialect], options: PoolOptions, words: list[str]) -> None:
    if missing := [program for program in speaks.programs if not shutil.which(program)]:
        raise BackendError(f"{speaks.name}'s {missing[0]} is not on the PATH. Use a login node, or --on HOST.")
    chain = JobChain(speaks.address(), str(options.shared_folder / f"farcall-script-{os.urandom(6).hex()}"))
    options.shared_folder.mkdir(parents=True, exist_ok=True)
    chain.folder.mkdir(0o700)
    with contextlib.ExitStack() as undo:
        undo.callback(chain.remove_folder)
        make_private_folder(chain.folder)
        dialect = speaks(str(chain.folder), options.own)
        keeper = shlex.join([sys.executable, "-P", "-m", f"{__package__}.renewal", dialect.folder])
        write_script(dialect, options, launch=f'exec {keeper} "$@"\n')
        shapes = SiteShapes(dialect, options)
        shape = _small_shape(shapes)
        lifetime = shapes.allowed_time(shape, _LIFETIME)
        plan = ScriptPlan(journal, words, dict(os.environ), list(shape.ways[0].words), lifetime)
        launches.note(journal, dialect=speaks.address(), jobs_folder=dialect.folder)
        undo.callback(chain.end)
        while refusal := _queue(chain, plan):
            longest = refusal.longest or math.inf
            if refusal.obstacle is not Obstacle.TOO_LONG or shape.stated_time or longest >= plan.lifetime:
                job = f"a job of {plan.lifetime / 60:g} min with {shlex.join(plan.request)}"
                raise BackendError(f"{speaks.name} would never start {job}: {refusal}")
            plan = plan._replace(lifetime=longest)
        undo.pop_all()


def _small_shape(shapes: SiteShapes) -> Shape:
    try:
        return shapes.of({"CPU": 1, "memory": _MEMORY})
    except ResourceError:
        return shapes.of({"CPU": 1})


def _queue(chain: JobChain, plan: ScriptPlan) -> Refused | None:
    """Submit the first job. If it turns out that it will never start, cancel it and return why."""
    chain.write_plan(plan)
    job = chain.submit(plan)
    with contextlib.suppress(Refused):
        for pause in _PAUSES_BETWEEN_LOOKS:
            time.sleep(pause)
            listing = chain.dialect.jobs().get(job)
            if not listing or listing.state is not JobState.QUEUED:
                break
            if listing.refusal:
                chain.dialect.cancel([job])
                return listing.refusal
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2], sys.argv[3:]))
