"""Folders and files under names that another user could have taken first."""

import os
import stat
import sys

import pytest

import farcall
from farcall.backends.common import hosts
from farcall.backends.common.pool.options import _shared_folder
from farcall.shipping.packages.cache import cache_folder
from farcall.system.private import NotPrivate, make_private_folder, private_opener

from support.commands import farcall as command
from support.processes import write_script

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="access lists decide there")

STRANGER = 54321


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def folder_with(mode, path):
    path.mkdir(parents=True)
    path.chmod(mode)
    return path


def test_a_new_folder_is_private_and_one_that_others_could_read_is_closed(tmp_path):
    readable = folder_with(0o755, tmp_path / "readable")
    (link := tmp_path / "link").symlink_to(folder_with(0o750, tmp_path / "larger disk"))
    for folder in tmp_path / "a" / "new", readable, link:
        make_private_folder(folder)
        assert mode_of(folder) == 0o700


def test_a_folder_that_others_could_write_is_refused_until_the_user_vouches_for_it(tmp_path):
    folder = folder_with(0o1777, tmp_path / "open to all")
    with pytest.raises(NotPrivate, match="other users can write") as refusal:
        make_private_folder(folder)
    assert os.system(str(refusal.value).partition("run: ")[2]) == 0
    make_private_folder(folder)


def test_a_file_system_that_ignores_modes_is_refused(tmp_path, monkeypatch):
    folder = folder_with(0o755, tmp_path / "share")
    monkeypatch.setattr(os, "chmod", lambda *_: None)
    with pytest.raises(NotPrivate, match="cannot keep other users out"):
        make_private_folder(folder)


@pytest.mark.root
def test_what_another_user_owns_or_a_shared_group_can_write_is_refused(tmp_path):
    own, theirs = folder_with(0o700, tmp_path / "own"), folder_with(0o700, tmp_path / "theirs")
    (link := tmp_path / "link").symlink_to(own)
    (file := tmp_path / "file").write_text("theirs")
    for path in theirs, link, file:
        os.lchown(path, STRANGER, STRANGER)
    for path in theirs, link:
        with pytest.raises(NotPrivate, match=f"belongs to another user .uid {STRANGER}"):
            make_private_folder(path)
    for path in file, link:
        with pytest.raises(NotPrivate, match="belongs to another user"):
            open(path, "a", opener=private_opener).close()

    make_private_folder(personal := folder_with(0o775, tmp_path / "personal group"))
    assert mode_of(personal) == 0o700
    os.chown(shared := folder_with(0o775, tmp_path / "shared group"), -1, STRANGER)
    with pytest.raises(NotPrivate, match="other users can write"):
        make_private_folder(shared)


def test_packages_are_not_taken_from_a_cache_that_others_can_write(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    usual = tmp_path / "cache" / "farcall"
    assert cache_folder() == str(usual) and mode_of(usual) == 0o700
    usual.chmod(0o777)
    assert cache_folder() != str(usual) and mode_of(cache_folder()) == 0o700


def test_slurms_default_shared_folder_is_private_or_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = _shared_folder(None)
    assert mode_of(folder) == 0o700
    folder.chmod(0o777)
    with pytest.raises(farcall.BackendError, match="shared_folder=: other users can write"):
        _shared_folder(None)


def test_a_worker_neither_uses_nor_writes_in_a_runs_folder_that_is_open_to_others(tmp_path, monkeypatch):
    monkeypatch.setenv("FARCALL_SCRATCH", str(tmp_path))
    taken = folder_with(0o777, tmp_path / "farcall-taken")
    with pytest.raises(NotPrivate, match="farcall-taken"):
        hosts.run_batch("taken", "1", b"", {}, print)
    hosts.cancel("taken", "1")
    hosts.close("taken")
    assert os.listdir(taken) == []


def test_only_the_user_can_read_the_log_of_a_detached_run(tmp_path):
    (log := tmp_path / "script.farcall.log").touch(0o644)
    command("run", "--detach", write_script(tmp_path, "raise SystemExit('a private matter')"), cwd=tmp_path, status=1)
    assert "a private matter" in log.read_text()
    assert mode_of(log) == mode_of(tmp_path / "script.farcall.run") == 0o600
