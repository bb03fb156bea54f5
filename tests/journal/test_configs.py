"""Configs and `Manager` proxies keep their keys from run to run, but never at the price of an old answer."""

import multiprocessing

import pytest

import farcall
from farcall.keys.calls import CallKeys
from farcall.shipping.collecting import Collector

from support.processes import write_script
from support.resuming import Job


@pytest.fixture
def omegaconf():
    library = pytest.importorskip("omegaconf").OmegaConf
    yield library
    library.clear_resolver("stamp")


def key(value):
    return CallKeys(Collector((), workers_share_disk=True), ()).of(value, "task")


def test_a_cached_value_counts_only_if_the_config_uses_it(omegaconf):
    def config(text, cached):
        made = omegaconf.create({"model": {"name": text}})
        omegaconf.get_cache(made)["stamp"][("day",)] = cached
        return key(made.model)

    assert config("plain", 1) == config("plain", 2) != config("other", 1)
    assert config("${stamp:year}", 1) == config("${stamp:year}", 2)
    assert config("${stamp:day}", 1) == config("${stamp:day}", 1) != config("${stamp:day}", 2)


def test_what_an_interpolation_reads_counts(omegaconf, monkeypatch):
    def config(rate=1):
        return key(omegaconf.create({"rate": rate, "model": {"x": "${rate} ${oc.env:SCALE,1} ${stamp:}"}}).model)

    omegaconf.register_new_resolver("stamp", lambda: 1)
    keys = [config(), config(rate=2)]
    assert config() == keys[0]
    monkeypatch.setenv("SCALE", "2")
    keys.append(config())
    omegaconf.register_new_resolver("stamp", lambda: 2, replace=True)
    assert len({*keys, config()}) == 4


def test_a_variable_with_a_computed_name_is_never_taken_for_the_same(omegaconf, caplog):
    config = omegaconf.create({"name": "SCALE", "x": "${oc.env:${name}}"})
    assert key(config) != key(config) and "computes the name" in caplog.text


@pytest.mark.slow
def test_a_hydra_app_resumes_until_its_target_is_edited(tmp_path):
    pytest.importorskip("hydra")
    source = """
        import hydra
        def train(cfg): return ran("train") or hydra.utils.call(cfg.model)

        @hydra.main(config_path=".", config_name="config", version_base=None)
        def main(cfg):
            with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
                result = ex.submit(train, cfg).result()
            print(result)
        main()
    """
    job = Job(tmp_path)
    (tmp_path / "config.yaml").write_text("rate: 2\nmodel: {_target_: models.fit, x: '${rate}'}\n")
    write_script(tmp_path, "def fit(x): return x * 10", "models.py")
    # Hydra leaves the time in the config's cache, here to the microsecond.
    folder = "hydra.run.dir=.out/${now:%f}"
    assert job.run(source, folder)[:2] == (20, ["train"])
    assert job.run(source, folder)[:2] == (20, [])
    assert job.run(source, folder, "rate=3")[:2] == (30, ["train"])
    write_script(tmp_path, "def fit(x): return x * 100", "models.py")
    assert job.run(source, folder)[:2] == (200, ["train"])


@pytest.mark.slow
def test_a_managers_semaphore_is_the_same_in_every_run_and_its_dict_is_never_stale(tmp_path, caplog):
    def limited(number, limit):
        import os

        with limit:
            return os.urandom(4)

    def copy(table):
        table["out"] = table["in"]
        return table["in"]

    def run(given):
        options = {"workers": 1, "journal": tmp_path / "run.farcall", "progress": False}
        with multiprocessing.get_context("spawn").Manager() as manager, farcall.Executor("local", **options) as ex:
            drawn, table = list(ex.array(limited, range(2), limit=manager.Semaphore(2)).results()), manager.dict()
            table["in"] = given
            assert ex.submit(copy, table).result() == table["out"] == given
            return drawn

    assert run(1) == run(1) == run(2)
    assert "a Manager's dict" in caplog.text
