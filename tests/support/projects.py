"""A project's folder with a script that is run again and again, each time by a new interpreter."""

from .resuming import Job

MAIN = """
if __name__ == "__main__":
    with farcall.Executor(workers={workers}, journal="run.farcall", progress=False) as ex:
        print(repr({body}))
"""
# A task waits for this file, which lies where nothing counts.
GO = "__pycache__/go"
IMPORTS = f"import functools, glob, runpy, sqlite3, subprocess, tempfile\nfrom pathlib import Path\nGO = {GO!r}\n"


class Project(Job):
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        super().__init__(folder)
        self.variables = {}

    def script(self, definitions, body, workers=1):
        return IMPORTS + definitions + MAIN.format(body=body, workers=workers)

    def go(self, definitions, body, workers=1):
        return self.run(self.script(definitions, body, workers))

    def write(self, name, text, mode=0o644):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        return path

    def read(self, name):
        return (self.folder / name).read_text()

    def _env(self):
        return super()._env() | self.variables
