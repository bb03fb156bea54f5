"""Reaching dispy nodes, and saying why when that fails."""

import logging
import os
import pickle
import shutil
import socket
import socketserver
import struct
import sys
import threading
import time

import pytest

import farcall

pytest.importorskip("dispy")

from farcall.backends.dispy import wire
from farcall.backends.dispy.addresses import Address, parse

from support.dispy import SECRET, Node, bare_python, dispy_nodes, package_folder
from support.processes import run_script, wait_until

pytestmark = pytest.mark.slow

engine = pytest.mark.engine


@pytest.fixture(scope="module")
def node():
    with dispy_nodes(1) as nodes:
        yield nodes[0]


def refusal(url, **options):
    started = time.monotonic()
    with pytest.raises(farcall.BackendError) as caught, farcall.Executor(url, **options) as ex:
        ex.submit(abs, 1).result(40)
    assert time.monotonic() - started < 35
    return str(caught.value)


def test_urls_name_hosts_and_ports():
    assert parse("dispy://a,B.example:9801, 10.0.0.1,[::1]:7000,a/") == [
        Address("a", 9701),
        Address("b.example", 9801),
        Address("10.0.0.1", 9701),
        Address("::1", 7000),
    ]


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "://",
        "://a,",
        "://,a",
        "://a:",
        "://a:x",
        "://a:0",
        "://a:70000",
        "://a/b",
        "://a b",
        "://*",
        "://[::1",
    ],
)
def test_malformed_urls_are_refused(rest):
    with pytest.raises(farcall.BackendError, match="malformed"):
        parse(f"dispy{rest}")


@pytest.mark.parametrize("url", ["dispy://hunter2@127.0.0.2", "dispy://127.0.0.2?secret=hunter2"])
def test_a_secret_in_the_url_is_refused_and_not_repeated(url):
    with pytest.raises(farcall.BackendError, match="FARCALL_DISPY_SECRET") as caught:
        parse(url)
    assert "hunter2" not in str(caught.value)


def test_messages_cannot_name_code():
    assert wire.load_plain(pickle.dumps({"a": [1]})) == {"a": [1]}
    with pytest.raises(ConnectionError, match="getpid has no place"):
        wire.load_plain(pickle.dumps(os.getpid))


@engine
def test_options_that_cannot_apply_are_refused(node):
    assert "--cpus" in refusal(node.url, workers=2)
    assert "--cpus" in refusal(node.url, resources={"GPU": 1})
    with pytest.raises(TypeError, match="secrte"):
        farcall.Executor(node.url, secrte="x")
    with pytest.raises(TypeError, match="secret must be a str"):
        farcall.Executor(node.url, secret=b"x")


@engine
def test_a_wrong_or_missing_secret_is_named(node, monkeypatch):
    monkeypatch.delenv("FARCALL_DISPY_SECRET", raising=False)
    message = refusal(node.url, secret="hunter2")
    assert "refused the secret" in message and "hunter2" not in message
    assert "without a secret" in refusal(node.url)


@engine
def test_the_secret_is_neither_logged_nor_stored(node, tmp_path, monkeypatch, caplog, capfd):
    monkeypatch.setenv("FARCALL_DISPY_SECRET", SECRET)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG)
    with farcall.Executor(node.url, journal="run.farcall") as ex:
        assert ex.submit(len, bytes(3 << 20)).result(30) == 3 << 20
        here, there = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}, node.contents()
        assert here and there and not [path for path, content in (here | there).items() if SECRET.encode() in content]
        assert SECRET not in repr(ex)
    assert SECRET not in caplog.text + "".join(capfd.readouterr())
    assert all(path.name.startswith("run.farcall") for path in tmp_path.iterdir())


@engine
def test_a_host_without_a_node_is_named():
    with socket.socket() as silent:
        silent.bind(("127.0.0.9", 0))
        assert "127.0.0.9" in (message := refusal(f"dispy://127.0.0.9:{silent.getsockname()[1]}"))
    assert "unreachable" in message


@engine
def test_another_program_on_the_port_is_named():
    class Greeter(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.9", 0), Greeter) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert "another program" in refusal(f"dispy://127.0.0.9:{server.server_address[1]}")


@engine
def test_another_version_of_dispy_is_named(tmp_path):
    python, packages = bare_python(tmp_path / "env")
    (packages / "dispy").unlink()
    source = shutil.copytree(package_folder("dispy"), packages / "dispy") / "__init__.py"
    source.write_text(source.read_text().replace(f'"{wire.VERSION}"', '"4.0.1"'))
    with Node(tmp_path, "127.0.0.5", python=python) as other:
        message = refusal(other.url, secret=SECRET)
        assert "dispy 4.0.1" in message and wire.VERSION in message
        wait_until(other.is_clean)


@engine
def test_another_version_of_python_is_named(node, monkeypatch):
    monkeypatch.setattr("farcall.backends.dispy.node.PYTHON", "3.99")
    message = refusal(node.url, secret=SECRET)
    assert "Python {}.{}".format(*sys.version_info) in message and "Python 3.99" in message


@engine
def test_a_node_needs_neither_farcall_nor_the_usual_port(tmp_path):
    def surroundings():
        import importlib.metadata

        return sys.prefix, sorted(one.name for one in importlib.metadata.distributions())

    python, _ = bare_python(tmp_path / "env")
    with Node(tmp_path, "127.0.0.5", port=9801, python=python, secret="") as bare:
        with farcall.Executor(bare.url, secret="") as ex:
            assert ex.submit(surroundings).result(30) == (str(tmp_path / "env"), [])
        wait_until(bare.is_clean)


@engine
def test_executors_of_one_process_share_a_node_and_follow_each_other(node):
    with farcall.Executor(node.url, secret=SECRET) as first:
        with farcall.Executor(node.url, secret=SECRET) as second:
            ours, theirs = first.array(abs, range(-500, 0)), second.array(str, range(500))
            assert list(ours.results()) == list(range(500, 0, -1))
            assert list(theirs.results()) == list(map(str, range(500)))
        assert first.submit(abs, -1).result(30) == 1
    with farcall.Executor(node.url, secret=SECRET) as third:
        assert third.submit(abs, -3).result(30) == 3
    wait_until(node.is_clean)
    wait_until(lambda: not [one for one in threading.enumerate() if one.name.startswith("farcall-dispy")])


@engine
def test_a_node_that_serves_another_process_is_refused(node, tmp_path):
    script = """
        import sys, farcall
        try:
            farcall.Executor(sys.argv[1])
        except farcall.BackendError as error:
            print(error)
    """
    with farcall.Executor(node.url, secret=SECRET) as ex:
        done = run_script(tmp_path, script, node.url, env={"FARCALL_DISPY_SECRET": SECRET})
        assert "serving another client" in done.stdout
        assert ex.submit(abs, -1).result(30) == 1


@engine
def test_a_script_that_never_shuts_down_leaves_the_node_clean(node, tmp_path):
    script = "import sys, farcall\nprint(farcall.Executor(sys.argv[1]).submit(abs, -4).result())"
    done = run_script(tmp_path, script, node.url, env={"FARCALL_DISPY_SECRET": SECRET})
    assert (done.stdout, done.stderr) == ("4\n", "")
    assert not node.files()


@engine
def test_a_limit_on_file_size_is_named(tmp_path):
    with Node(tmp_path, "127.0.0.5", "--max_file_size", "2M") as strict:
        for function, argument in (len, bytes(3 << 20)), (bytes, 3 << 20):
            with (
                pytest.raises(farcall.BackendError, match="max_file_size"),
                farcall.Executor(strict.url, secret=SECRET) as ex,
            ):
                ex.submit(function, argument).result(30)


@engine
def test_the_client_port_ignores_strangers(node):
    pulse = b"PULSE:" + pickle.dumps({"token": "farcall-0", "living": [], "ended": []})
    with farcall.Executor(node.url, secret=SECRET) as ex:
        for request, answer in [
            (b"GET / HTTP/1.1\r\n\r\n", b""),
            (struct.pack(">L", 14) + b"JOB_REPLY:junk", b""),
            (struct.pack(">L", len(pulse)) + pulse, b"\0\0\0\3NAK"),
        ]:
            with socket.create_connection(("127.0.0.1", node.port - 1), 10) as stranger:
                stranger.sendall(request)
                try:
                    assert stranger.recv(100) == answer
                except ConnectionResetError:
                    assert not answer
        assert ex.submit(abs, -1).result(30) == 1
