import math

import pytest

from farcall.backends.common import hosts
from farcall.backends.common.gpus import Gpus


def test_a_time_limit_reaches_present_and_future_hosts(monkeypatch, tmp_path):
    class Host(hosts.Host):
        def limit_time(self, seconds_left, lifetime):
            self.limit = seconds_left, lifetime

        def run(self, *_, **__):
            return self.limit, []

    def limit(run):
        return pytest.approx(hosts.run_batch(run, "1", b"", {}, print)[0], abs=30)

    monkeypatch.setenv("FARCALL_SCRATCH", str(tmp_path))
    monkeypatch.setattr(hosts, "Host", Host)
    monkeypatch.setattr(hosts, "_ends", dict(hosts._ends))
    assert limit("present") == (math.inf, math.inf)
    hosts.limit_time(1000, 3600)
    hosts.limit_time(100, run="retiring")
    assert limit("present") == (1000, 3600) == limit("future")
    assert limit("retiring") == (100, math.inf)
    hosts.limit_time(2000, 3600)
    assert limit("present") == (2000, 3600)
    for run in "present", "future", "retiring":
        hosts.close(run)


def test_a_stopped_batch_does_not_wait_for_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4")
    gpus, answers = Gpus(1), [True, False]
    with gpus.holding(1), pytest.raises(InterruptedError), gpus.holding(0.5, answers.pop):
        pass
    assert not answers
