"""Running Grid Engine's programs, and what their refusals mean."""

import re

from ..common.pool import commands
from ..common.pool.dialect import Obstacle
from ..common.pool.job_variables import variables_for_jobs

# The first that matches counts. Before "no suitable queues" come the reasons of every queue, which may say anything.
_OBSTACLES = {
    r"no suitable queue": Obstacle.THIS_REQUEST,
    r"commlib|unable to (contact|send)|can't connect|no response|timeout|try again|temporarily": Obstacle.NOT_NOW,
    r"only \d+ jobs are allowed|max_u_jobs": Obstacle.TOO_MANY,
    r"invalid option|unknown queue|project|submit host|SGE_ROOT": Obstacle.EVERY_JOB,
}


def run(*command: str) -> str:
    return commands.run(command, variables_for_jobs(), _obstacle_in)


def _obstacle_in(words: str) -> Obstacle:
    return next((kind for pattern, kind in _OBSTACLES.items() if re.search(pattern, words)), Obstacle.THIS_REQUEST)
