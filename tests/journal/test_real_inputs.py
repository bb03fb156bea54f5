"""Real libraries and programs read the inputs, however a call names them and wherever they lie."""

import os
import shutil
import subprocess
import sys

import pytest

import farcall

from support import dask
from support.projects import Project

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the programs are Linux's")]

# How to write the number `n` to `path`, and how to read it back.
FORMATS = {
    "hdf5": ("h5py", "h5py.File(path, 'w').attrs['n'] = n", "h5py.File(str(path)).attrs['n']"),
    "parquet": (
        "pyarrow.parquet",
        "pyarrow.parquet.write_table(pyarrow.table({'n': [n]}), path)",
        "pyarrow.parquet.ParquetFile(str(path)).read()['n'][0].as_py()",
    ),
    "shell": ("os", "Path(path).write_text(str(n))", "subprocess.check_output('sh', input=f'cat {path}'.encode())"),
}
# The argument of task `k`, how the task gets its number from that argument `x`, and whether `x` names the file.
NAMINGS = {
    "text": ("name(k)", "read(x)", True),
    "dict": ("{'input': os.path.abspath(name(k))}", "read(x['input'])", True),
    "folder": ("Path(name(k)).parent", "read(x / 'input')", True),
    "future": ("ex.submit(Path, name(k))", "read(x)", True),
    "computed": ("k", "read(name(x))", False),
    "cached": ("k", "cached()[x]", False),
    "per_worker": ("k", "table[x]", False),
}
SOURCE = """
import {module}
def name(k): return f"data/{{k}}/input"
def read(path): return int({read})
def read_all(): return [read(name(k)) for k in range(3)]
cached, table = functools.cache(read_all), farcall.per_worker(read_all)
def task(k, x):
    ran(k)
    Path(f"data/{{k}}/output").write_text(str(number := {use}))
    return number
for k, n in {edits}.items():
    os.makedirs(os.path.dirname(path := name(k)), exist_ok=True)
    {write}
"""
# Each naming meets both views, and the formats take turns.
CELLS = [
    (list(FORMATS)[(at + shift) % len(FORMATS)], naming, view)
    for at, naming in enumerate(NAMINGS)
    for shift, view in enumerate(["kernel", "python"])
]


@pytest.mark.parametrize(("format", "naming", "view"), CELLS)
def test_an_edit_to_an_input_is_never_missed(tmp_path, format, naming, view):
    (module, write, read), (argument, use, is_named) = FORMATS[format], NAMINGS[naming]
    pytest.importorskip(module)
    job = Project(tmp_path / "project")
    job.variables["FARCALL_WATCH"] = view

    def go(edits):
        source = SOURCE.format(module=module, read=read, write=write, use=use, edits=edits)
        return job.go(source, f"[f.result() for f in [ex.submit(task, k, {argument}) for k in range(3)]]")

    assert go({0: 1, 1: 2, 2: 3}).value == [1, 2, 3]
    assert go({})[:2] == ([1, 2, 3], [])
    edited = go({0: 7})
    assert edited.value == [7, 2, 3]
    if is_named and view == "kernel":
        assert edited.ran == ["0"]


MPI_SOLVER = """
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, part, sum;
    char name[20];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    sprintf(name, "part%d", rank);
    fscanf(fopen(name, "r"), "%d", &part);
    MPI_Reduce(&part, &sum, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (!rank) printf("%d", sum);
    return MPI_Finalize();
}
"""


@pytest.mark.engine
@pytest.mark.skipif(not shutil.which("mpicc.mpich"), reason="needs Debian's mpich and libmpich-dev")
def test_the_inputs_of_every_rank_of_an_mpi_program_count(tmp_path):
    job = Project(tmp_path / "project")
    subprocess.run(["mpicc.mpich", "-o", "solver", job.write("solver.c", MPI_SOLVER)], cwd=job.folder, check=True)
    source = 'def solve(): return ran() or int(subprocess.check_output(["mpiexec.mpich", "-n", "2", "./solver"]))'
    job.write("part0", "1")
    job.write("part1", "2")
    assert job.go(source, "ex.submit(solve).result()").value == 3
    assert job.go(source, "ex.submit(solve).result()") == (3, [], "")
    job.write("part1", "20")
    assert job.go(source, "ex.submit(solve).result()").value == 21


@pytest.mark.root
@pytest.mark.engine
def test_a_file_on_a_workers_own_disk_is_checked_there(tmp_path):
    (disk := tmp_path / "disk").mkdir()

    class Node:
        address = "127.0.0.1"
        prefix = ("unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {disk} && exec "$@"', "sh")

    def load(path):
        return path.read_text(), os.urandom(8)

    def run(text=None):
        if text:
            with farcall.Executor(cluster.url) as ex:
                ex.submit((disk / "input").write_text, text).result()
        with farcall.Executor(cluster.url, journal=tmp_path / "run.farcall") as ex:
            return ex.submit(load, disk / "input").result()

    with dask.cluster(0) as cluster:
        cluster.add_worker(host=Node)
        first = run("a")
        assert not (disk / "input").exists()
        assert run() == run("a") == first
        assert run("b")[0] == "b"
