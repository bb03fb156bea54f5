"""`packages=`, for workers that do not have what the client has."""

import json
import os
import subprocess
import sys

import pytest

from support import dask, hyperqueue, packages, slurm
from support.processes import run_python, run_script, wait_until, write_script

pytestmark = [pytest.mark.engine, pytest.mark.slow]

JOB = """
    import json, os, sys, time, farcall
    sys.path.insert(0, "site-packages")
    import far_model

    def where(_):
        return far_model.far_base.VERSION, far_model.far_base.WHERE

    with farcall.Executor(sys.argv[1], **json.loads(sys.argv[2])) as ex:
        print(*set(ex.array(where, range(4)).results(120)))
"""


@pytest.fixture
def index(tmp_path, monkeypatch):
    """The client has far-model 1.0 and far-base 2.0. Only the second is on the index."""
    packages.install(tmp_path / "site-packages", "far-model", "1.0", requires=["far-base"], source="import far_base")
    packages.install(tmp_path / "site-packages", "far-base", "2.0", source=packages.SAYS_WHERE)
    with packages.serving(tmp_path / "index") as index:
        for version in "2.0", "2.1":
            index.add("far-base", version, source=packages.SAYS_WHERE)
        for name, value in {**index.variables, "XDG_CACHE_HOME": str(tmp_path / "cache")}.items():
            monkeypatch.setenv(name, value)
        yield index


def run(folder, url, check=True, source=JOB, **options):
    return run_script(folder, source, url, json.dumps(options), check=check)


def test_a_match_is_built_once_from_the_index_and_the_client_and_leaves_the_engines_own_alone(tmp_path, index):
    packages.install(own := tmp_path / "own" / "site-packages", "far-base", "1.0", source="WHERE = 'worker'")
    before = sorted(own.rglob("*.py"))
    with dask.cluster(env={"PYTHONPATH": str(own)}) as cluster:
        assert [run(tmp_path, cluster.url, packages="match").stdout for _ in "12"] == ["('2.0', 'index')\n"] * 2
        with cluster.client() as client:
            assert client.submit(lambda: __import__("far_base").WHERE).result() == "worker"
    assert index.downloads == ["far_base-2.0"] and sorted(own.rglob("*.py")) == before


def test_a_library_has_the_optional_packages_that_it_loads_on_the_client(tmp_path, index):
    extras = [f'{name}; extra == "all"' for name in ("far-base", "far-plots", "far-absent")]
    source = "try:\n    from far_base import VERSION\nexcept ImportError:\n    VERSION = 'fallback'"
    packages.install(tmp_path / "site-packages", "far-frames", "1.0", requires=extras, source=source)
    packages.install(tmp_path / "site-packages", "far-plots", "1.0")
    job = """
        import importlib.util, sys, farcall
        sys.path.insert(0, "site-packages")

        def compute():
            import far_frames
            return far_frames.VERSION

        with farcall.Executor(sys.argv[1], packages="match") as ex:
            print(ex.submit(compute).result(120), compute(), ex.submit(importlib.util.find_spec, "far_plots").result())
    """
    with dask.cluster(1) as cluster:
        assert run(tmp_path, cluster.url, source=job).stdout == "2.0 2.0 None\n"


def test_what_a_worker_has_in_the_right_version_is_used(tmp_path, index):
    packages.install(own := tmp_path / "own" / "site-packages", "far-base", "2.0", source="WHERE = 'worker'")
    with dask.cluster(1, env={"PYTHONPATH": str(own)}) as cluster:
        assert run(tmp_path, cluster.url, packages="match").stdout == "('2.0', 'worker')\n"
    assert not index.downloads


def test_without_the_option_a_missing_package_mentions_it_and_another_version_earns_one_warning(tmp_path, index):
    own = tmp_path / "own" / "site-packages"
    packages.install(own, "far-base", "1.0", source="WHERE = 'worker'")
    with dask.cluster(env={"PYTHONPATH": str(own)}) as cluster:
        said = run(tmp_path, cluster.url, check=False).stderr
        assert "far_model" in said and 'packages="match"' in said.splitlines()[-1] + said.splitlines()[-2]
        packages.install(own, "far-model", "0.9", requires=["far-base"], source="import far_base")
        done = run(tmp_path, cluster.url)
    assert done.stdout == "('1.0', 'worker')\n" and done.stderr.count("far-model is 1.0 here and 0.9 on") == 1


def test_a_list_names_requirements_and_one_that_cannot_be_met_is_named(tmp_path, index):
    source = """
        import json, sys, farcall
        with farcall.Executor(sys.argv[1], **json.loads(sys.argv[2])) as ex:
            print(ex.submit(lambda: __import__("far_base").VERSION).result(120))
    """
    with dask.cluster(1) as cluster:
        assert run(tmp_path, cluster.url, source=source, packages=["Far_Base>2"]).stdout == "2.1\n"
        said = run(tmp_path, cluster.url, False, source, packages=["far-base>3"]).stderr
    assert "far-base>3 cannot be installed" in said


def test_with_no_index_in_reach_packages_are_copied_unless_they_are_for_another_platform(tmp_path, index, monkeypatch):
    for name, value in packages.no_index().items():
        monkeypatch.setenv(name, value)
    with hyperqueue.cluster() as cluster:
        assert run(tmp_path, cluster.url, packages="match").stdout == "('2.0', 'client')\n"
        packages.install(tmp_path / "site-packages", "far-mac", "1.0", tag="cp311-cp311-macosx_14_0_arm64")
        said = run(tmp_path, cluster.url, False, JOB.replace("far_model", "far_mac"), packages="match").stderr
    assert "far-mac 1.0 cannot be installed" in said and "macosx_14_0_arm64" in said


def test_on_ray(tmp_path, index):
    # Ray gives its workers the path of the script that starts it.
    start = "import ray; ray.init(num_cpus=2, include_dashboard=False); sys.path"
    source = JOB.replace("sys.path", start)
    assert run(tmp_path, "ray", source=source, packages="match").stdout == "('2.0', 'index')\n"


def test_on_dispy(tmp_path, index):
    from support.dispy import SECRET, dispy_nodes

    with dispy_nodes(1) as nodes:
        assert run(tmp_path, nodes.url, packages="match", secret=SECRET).stdout == "('2.0', 'index')\n"


@pytest.mark.root
def test_on_slurm(tmp_path, tmp_path_factory, index):
    with slurm.cluster(tmp_path_factory):
        assert run(tmp_path, "slurm", packages="match").stdout == "('2.0', 'index')\n"


def test_a_builder_that_is_killed_halfway_leaves_nothing_that_the_next_would_use(tmp_path):
    source = """
        import os, sys, time
        from farcall.shipping.packages.cache import make_once

        def fill(draft):
            os.mkdir(draft)
            open(f"{draft}/{sys.argv[1]}", "w").close()
            time.sleep(float(sys.argv[1]))

        print(os.listdir(make_once("built", fill)))
    """
    script = write_script(tmp_path, source)
    with subprocess.Popen([sys.executable, script, "600"], cwd=tmp_path) as first:
        wait_until(lambda: list(tmp_path.glob("built.draft-*/600")))
        first.kill()
    assert run_python(script, "0", cwd=tmp_path).stdout == "['0']\n"
    assert not [name for name in os.listdir(tmp_path) if "draft" in name]
