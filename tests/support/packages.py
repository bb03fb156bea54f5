"""Tiny distributions, installed in a folder or served by an index on loopback."""

import base64
import contextlib
import functools
import hashlib
import http.server
import json
import os
import socket
import threading
import zipfile

# One source for the client and the index, which tells a download from a copy: only an installer leaves that file.
SAYS_WHERE = """
import glob
WHERE = "index" if glob.glob(f"{glob.escape(__path__[0])}-*.dist-info/INSTALLER") else "client"
"""


def files_of(name, version, *, requires=(), source="", tag="py3-none-any", module=None, hashed=False):
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    head = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    files = {
        f"{module or name.replace('-', '_')}/__init__.py": f"VERSION = {version!r}\n{source}",
        f"{info}/METADATA": "\n".join(head) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    rows = [f"{path},{_hash_and_size(text) if hashed else ','}\n" for path, text in files.items()]
    return files | {f"{info}/RECORD": "".join(rows) + f"{info}/RECORD,,\n"}


def _hash_and_size(text):
    digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
    return f"sha256={digest},{len(text.encode())}"


def install(folder, name, version, origin=None, **options):
    """Gives its metadata's folder. `origin` is the content of its `direct_url.json`."""
    for path, text in files_of(name, version, **options).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    if origin:
        (folder / path).with_name("direct_url.json").write_text(json.dumps(origin))
    return (folder / path).parent


class Index:
    def __init__(self, folder, url):
        self._folder, self.downloads, self.requests = folder, [], []
        self.variables = variables_for(url)

    def add(self, name, version, **options):
        (self._folder / name).mkdir(parents=True, exist_ok=True)
        wheel = self._folder / name / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w") as zipped:
            for path, text in files_of(name, version, **options).items():
                zipped.writestr(path, text)


def variables_for(url):
    """With these, neither installer knows of any other index."""
    others = dict.fromkeys(["PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "UV_INDEX", "UV_EXTRA_INDEX_URL"], "")
    pip = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": url, "PIP_NO_INDEX": "0", "no_proxy": "127.0.0.1"}
    return others | pip | {"UV_NO_CONFIG": "1", "UV_DEFAULT_INDEX": url, "UV_OFFLINE": "0"}


def no_index():
    """The variables for one on a closed port."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return variables_for(f"http://127.0.0.1:{server.getsockname()[1]}")


@contextlib.contextmanager
def serving(folder):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            index.requests.append(self.path)
            if self.command == "GET" and self.path.endswith(".whl"):
                index.downloads.append(os.path.basename(self.path).removesuffix("-py3-none-any.whl"))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        index = Index(folder, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield index
        finally:
            server.shutdown()
