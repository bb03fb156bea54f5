"""Tiny distributions, installed in a folder or served by an index on loopback."""

import contextlib
import functools
import http.server
import os
import socket
import threading
import zipfile


def files_of(name, version, *, requires=(), source="", tag="py3-none-any", module=None):
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    head = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    files = {
        f"{module or name.replace('-', '_')}/__init__.py": f"VERSION = {version!r}\n{source}",
        f"{info}/METADATA": "\n".join(head) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])}


def install(folder, name, version, **options):
    """Gives its metadata's folder."""
    for path, text in files_of(name, version, **options).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return (folder / path).parent


class Index:
    def __init__(self, folder, url):
        self._folder, self.downloads = folder, []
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
            if self.command == "GET" and self.path.endswith(".whl"):
                index.downloads.append(os.path.basename(self.path).removesuffix("-py3-none-any.whl"))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        index = Index(folder, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield index
        finally:
            server.shutdown()
