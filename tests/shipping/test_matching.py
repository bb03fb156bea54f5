"""Which build of a package tasks import under `packages="match"`, where the client, worker and index all differ."""

import functools
import json
import os
import shutil
import sys
import tarfile

import pytest

from farcall.shipping.packages.installers import Installers, NotInstalled
from farcall.shipping.packages.needs import Package

from support import dask, packages
from support.processes import run_script, write_script

pytestmark = [pytest.mark.engine, pytest.mark.slow]

MAC, LINUX = "cp311-cp311-macosx_14_0_arm64", f"py3-none-linux_{os.uname().machine}"
FOLDER = {"url": "file:///project", "dir_info": {}}

# Each package is imported by one task, and says which build it is.
JOB = """
    import json, sys, farcall
    sys.path.insert(0, "site-packages")
    answers = {}
    with farcall.Executor(sys.argv[1], packages=json.loads(sys.argv[2])) as ex:
        for name in sys.argv[3:]:
            exec(f"def build():\\n    import {name}\\n    return {name}.BUILD")
            future = ex.submit(build)
            answers[name] = str(future.exception(120) or future.result())
    print(json.dumps(answers))
"""


def at_commit(commit):
    return {"url": "file:///repository", "vcs_info": {"vcs": "git", "commit_id": commit}}


def install(folder, name, version, build, **options):
    return packages.install(folder, name, version, source=f"BUILD = {build!r}", hashed=True, **options)


def add_source_archive(index_folder, name, version, setup):
    source = write_script(index_folder.parent / "sources" / f"{name}-{version}", setup, "setup.py").parent
    (index_folder / name).mkdir()
    with tarfile.open(index_folder / name / f"{name}-{version}.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Gives the index, and a function that runs `JOB`."""
    folder = tmp_path_factory.mktemp("matching")
    client = functools.partial(install, folder / "site-packages")
    worker = functools.partial(install, folder / "own" / "site-packages")
    with packages.serving(folder / "index") as index:
        client("site_build", "2.5.1", "general", requires=["general_only"])
        client("general_only", "1.0", "of no use here", tag=MAC)
        worker("site_build", "2.5.1+rocm6.2", "the site's", requires=["site_helper"])
        worker("site_helper", "1.0", "")
        client("site_compiled", "1.0", "the client's", tag=LINUX)
        worker("site_compiled", "1.0", "the site's", tag=LINUX, origin=FOLDER)

        client("other_commit", "0.1", "new", origin=at_commit("new"))
        worker("other_commit", "0.1", "old", origin=at_commit("old"))
        client("same_commit", "0.1", "for macOS", origin=at_commit("same"), tag=MAC)
        worker("same_commit", "0.1", "for Linux", origin=at_commit("same"), tag=LINUX)
        client("released", "0.1", "the release")
        worker("released", "0.1", "a later commit", origin=at_commit("later"), tag=LINUX)
        client("rebuilt", "0.1", "new")
        worker("rebuilt", "0.1", "old")
        for name, theirs in ("same_sources", "as at home"), ("other_sources", "older"):
            client(name, "0.1", "as at home", origin=FOLDER, tag=MAC)
            worker(name, "0.1", theirs, origin=FOLDER, tag=LINUX)
            index.add(name.replace("_", "-"), "0.1", source="BUILD = 'a namesake'")

        client("tampered", "0.1", "plain", tag=LINUX)
        edited = worker("tampered", "0.1", "plain", tag=LINUX).parent / "tampered" / "__init__.py"
        edited.write_text(edited.read_text().replace("plain", "edited by hand"))

        client("private", "0.1", "the lab's")
        index.add("private", "0.1", source="BUILD = 'a namesake'", hashed=True)
        client("unbuilt", "0.1", "the lab's")
        add_source_archive(folder / "index", "unbuilt", "0.1", "")
        edited = client("patched", "0.1", "plain").parent / "patched" / "__init__.py"
        edited.write_text(edited.read_text().replace("plain", "fixed"))
        os.utime(edited, (0, edited.stat().st_mtime + 5))
        index.add("patched", "0.1", source="BUILD = 'plain'", hashed=True)

        client("for_mac", "2.0", "for macOS", tag=MAC, requires=["dropped", "mac_only"])
        client("mac_only", "1.0", "", tag=MAC)
        source = "import dropped, linux_only\nBUILD = f'{linux_only.VERSION} and {dropped.VERSION}'"
        index.add("for-mac", "2.0", requires=["linux_only<2", "dropped"], source=source)
        for name, version in ("linux-only", "1.5"), ("linux-only", "2.0"), ("dropped", "3.0"):
            index.add(name, version)

        variables = {**index.variables, "XDG_CACHE_HOME": str(folder / "cache")}
        with dask.cluster(1, env={**variables, "PYTHONPATH": str(folder / "own" / "site-packages")}) as cluster:
            yield index, lambda choice, *names: run_script(folder, JOB, cluster.url, json.dumps(choice), *names)


EXPECTED = {
    "site_build": "the site's",
    "site_compiled": "the site's",
    "other_commit": "new",
    "same_commit": "for Linux",
    "released": "the release",
    "rebuilt": "new",
    "tampered": "plain",
    "same_sources": "as at home",
    "private": "the lab's",
    "unbuilt": "the lab's",
    "patched": "fixed",
    "for_mac": "1.5 and 3.0",
}


@pytest.fixture(scope="module")
def answers(site):
    _, run = site
    first, again = (json.loads(run("match", *EXPECTED, "other_sources").stdout) for _ in range(2))
    assert first == again  # The second run finds all in the worker's cache.
    return first


@pytest.mark.parametrize("name", EXPECTED)
def test_tasks_import_the_right_build(answers, name):
    assert answers[name] == EXPECTED[name]


def test_a_project_that_can_be_neither_copied_nor_found_is_refused_by_name(answers):
    assert "other-sources 0.1 cannot be installed: it is not from an index" in answers["other_sources"]


def test_the_source_archive_of_a_namesake_is_not_even_fetched(site, answers):
    index, _ = site
    assert "/unbuilt/" in index.requests and not [path for path in index.requests if path.endswith(".tar.gz")]


def test_without_the_option_another_commit_earns_a_warning_and_the_sites_build_none(site):
    _, run = site
    said = run(None, "other_commit", "site_build").stderr
    assert "other-commit is 0.1 (commit new) here and 0.1 (commit old) on" in said and "site-build" not in said


def test_a_list_keeps_the_sites_build_whatever_the_client_has(site):
    _, run = site
    assert json.loads(run(["site_build==2.5.1"], "site_build").stdout) == {"site_build": "the site's"}


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_index_in_pips_configuration_file_is_used(tmp_path, monkeypatch, installer):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PIP_CONFIG_FILE", "site.conf")
    monkeypatch.chdir(tmp_path)
    if installer == "uv":
        (tmp_path / "uv").symlink_to(shutil.which("uv") or shutil.which("uv", path=os.path.dirname(sys.executable)))
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setitem(sys.modules, "pip", None)
    with packages.serving(tmp_path / "index") as index:
        index.add("far-base", "2.0+site")
        (tmp_path / "site.conf").write_text(f"[global]\nindex-url = {index.variables['PIP_INDEX_URL']}\n")
        Installers().install(Package("far-base", "2.0"), str(tmp_path / "target"))
        assert (tmp_path / "target" / "far_base-2.0+site.dist-info" / "INSTALLER").read_text().strip() == installer

        (tmp_path / "site.conf").write_text((tmp_path / "site.conf").read_text() + "no-index = true\n")
        with pytest.raises(NotInstalled):
            Installers().install(Package("far-base", "2.0"), str(tmp_path / "target"))
    assert len(index.downloads) == 1
