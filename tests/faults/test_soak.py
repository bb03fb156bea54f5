"""A short run of the soak command, and that its checks can fail."""

import hashlib
import runpy
import types

import pytest

import farcall

from support.journals import edit
from support.processes import ROOT, run_python

pytest.importorskip("psutil")

SOAK = ROOT / "benchmarks" / "soak.py"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local", *(pytest.param(n, marks=pytest.mark.engine) for n in ("dask", "dispy"))])
def test_a_short_soak(backend):
    pytest.importorskip({"local": "farcall", "dask": "distributed"}.get(backend, backend))
    report = run_python(SOAK, backend, "--seconds=12", "--interval=1").stdout
    assert "0 missing, 0 recorded twice" in report


def test_the_soak_notices_growth_loss_and_repeats(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SOAK.parent)
    soak, journal = runpy.run_path(SOAK), tmp_path / "run.farcall"
    samples = {("flat", "MiB"): [30, 90] * 20, ("leaky", "files"): list(range(40))}
    assert list(soak["growth"](samples)) == ["leaky grew by 20.0 files"]

    with farcall.Executor("local", workers=1, journal=journal) as ex:
        list(ex.options(name="task").map(lambda n: (n, b"nonce", 0, b""), range(3)))

    def breaches(fed, seen):
        return len(list(soak["audit"](journal, types.SimpleNamespace(fed=fed, seen=hashlib.blake2b(seen)))))

    assert [breaches(3, b"nonce" * 3), breaches(4, b"nonce" * 3), breaches(3, b"other")] == [0, 1, 1]
    edit(journal, "INSERT INTO calls (name, start, count, cells) VALUES ('task', 1, 1, 'again')")
    assert breaches(3, b"nonce" * 3) == 1
