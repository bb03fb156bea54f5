"""The clusters of the soak. Each has a worker that is left alone, a second that suffers, and maybe a broken third."""

import contextlib
import sys
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

BROKEN, SECOND = {"NODE_HEALTH": "bad"}, {"second": 1}
# Dask's profiles, logs and samples are bounded, but take up to an hour to fill, which looks like a leak.
SHORT_HISTORIES = {
    "DASK_DISTRIBUTED__ADMIN__LOW_LEVEL_LOG_LENGTH": "20",
    "DASK_DISTRIBUTED__ADMIN__LOG_LENGTH": "20",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__LOG_LENGTH": "20",
}
PRELOADS = "DASK_DISTRIBUTED__SCHEDULER__PRELOAD", "DASK_DISTRIBUTED__WORKER__PRELOAD"
# Ray's records of tasks are bounded too.
FEW_RECORDS = {"RAY_task_events_report_interval_ms": "0"}


def family(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    return set()


class Local:
    url, options = "local", {"workers": 3}
    restart_second = None
    has_broken_node = False
    # What long tasks ask for, so that they run on the worker that suffers.
    long_request = None

    def __init__(self, stack):
        pass

    def pids(self):
        return {child.pid for child in psutil.Process().children(recursive=True)}

    def spared(self, children):
        return set(children[:1])

    def second(self, child):
        """The processes to freeze."""
        return {child}

    def thawed(self):
        pass

    def folders(self):
        return []


class Dask(Local):
    has_broken_node, long_request = True, SECOND

    def __init__(self, stack):
        import forget_dask_keys

        from support.dask import cluster

        env = SHORT_HISTORIES | dict.fromkeys(PRELOADS, repr([forget_dask_keys.__file__]))
        self._cluster = stack.enter_context(cluster(1, threads=2, env=env))
        self._first, self._second = self._cluster.workers[0], self._cluster.add_worker(2, resources="second=1")
        self._cluster.add_worker(env=BROKEN)
        self.url, self.options = self._cluster.url, {}

    def spared(self, children):
        return {self._cluster.scheduler.pid, *family(self._first.pid)}

    def second(self, child):
        return family(self._second.pid)

    def folders(self):
        return [worker.scratch for worker in self._cluster.workers[:3]]

    def restart_second(self):
        self._cluster.kill(self._second)
        # As on the same machine, where the next worker removes what a killed one left.
        scratch = {"FARCALL_SCRATCH": str(self._cluster.workers[1].scratch)}
        self._second = self._cluster.add_worker(2, resources="second=1", env=scratch)


class Ray(Local):
    has_broken_node, long_request = True, SECOND

    def __init__(self, stack):
        import ray

        from support.ray import cluster

        self._cluster = stack.enter_context(cluster(2, quick_timeouts=True, env=FEW_RECORDS))
        self._cluster.add_node(1, env=BROKEN | FEW_RECORDS)
        self._second = self._cluster.add_node(2, resources=SECOND, env=FEW_RECORDS)
        stack.enter_context(ray.init(self._cluster.address, logging_level="ERROR", log_to_driver=False))
        self.url, self.options = "ray", {}

    def spared(self, children):
        """Not Ray's daemons, which run no code of farcall's, and grow with each node that dies."""
        processes = psutil.process_iter(["name"])
        workers = {process.pid for process in processes if process.info["name"].startswith("ray::")}
        return set().union(*map(family, workers.intersection(self._cluster.nodes[0].pids())))

    def second(self, child):
        return set(self._second.pids())

    def folders(self):
        return [node.scratch for node in self._cluster.nodes[:2]]

    def restart_second(self):
        self._second.kill()
        self._second = self._cluster.add_node(2, resources=SECOND, env=FEW_RECORDS)

    # Ray has declared it dead meanwhile.
    thawed = restart_second


class Dispy(Local):
    def __init__(self, stack):
        from support.dispy import SECRET, dispy_nodes

        self._nodes = stack.enter_context(dispy_nodes(2, cpus=2))
        self.url, self.options = self._nodes.url, {"secret": SECRET}

    def pids(self):
        return super().pids().union(*(node.processes() for node in self._nodes))

    def spared(self, children):
        return {self._nodes[0].process.pid, *self._nodes[0].processes()}

    def second(self, child):
        return {self._nodes[1].process.pid, *self._nodes[1].processes()}

    def folders(self):
        return [node.folder for node in self._nodes]

    def restart_second(self):
        self._nodes[1].kill()
        self._nodes[1].start()
