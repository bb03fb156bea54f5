"""A real sshd for each file of tests, and its home folder."""

import pytest

from support import sshd


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with sshd.site(tmp_path_factory) as home:
        yield home


@pytest.fixture
def home(server):
    profile = (server / ".profile").read_text()
    yield server
    (server / ".profile").write_text(profile)
    (server / ".bash_profile").unlink(missing_ok=True)
