"""Tasks that span the two nodes of a real SLURM, with real MPI."""

import os
import subprocess
import sys
import time

import pytest

import farcall

from support import slurm
from support.outliving import Study
from support.processes import wait_until
from support.ranks import check_survival

pytestmark = slurm.MARKS
PAIR = "slurm://pair"


@pytest.fixture(scope="module", autouse=True)
def shared(tmp_path_factory):
    with slurm.cluster(tmp_path_factory, "--random-ids") as folder:
        yield folder


def place():
    from mpi4py import MPI

    names = "SLURMD_NODENAME", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS"
    return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, *map(os.environ.get, names)


def test_ranks_are_spread_and_a_tasks_own_srun_has_the_nodes(shared):
    def solve():
        solver = "from mpi4py import MPI; import os; print(MPI.COMM_WORLD.size, os.environ['SLURMD_NODENAME'])"
        lines = subprocess.check_output(["srun", sys.executable, "-c", solver], text=True).splitlines()
        return sorted(lines), os.environ["OMP_NUM_THREADS"]

    with farcall.Executor(PAIR, workers=1) as ex:
        assert ex.options(ranks=3, nodes=2, resources={"CPU": 2}).submit(place).result(60) == [
            (0, 3, "one", "0", "0", "2", "2"),
            (1, 3, "one", "1", "1", "2", "2"),
            (2, 3, "two", "2", "0", "1", "2"),
        ]
        solved = ex.options(nodes=2, resources={"CPU": 2}).submit(solve).result(60)
        assert solved == (["4 one", "4 one", "4 two", "4 two"], "1")
        with pytest.raises(farcall.ResourceError, match="SLURM refuses"):
            ex.options(nodes=3).submit(solve)
    assert not slurm.jobs() and not os.listdir(shared)


@pytest.mark.large
def test_a_plugin_that_leaves_each_rank_alone_is_an_error():
    with farcall.Executor(PAIR, setup="export SLURM_MPI_TYPE=none") as ex:
        error = ex.options(ranks=2, nodes=2).submit(place).exception(60)
    assert "this task has 2 ranks, but MPI sees 1" in str(error)


@pytest.mark.large
def test_no_value_is_taken_after_mpi_abort():
    def solve():
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == 1:
            MPI.COMM_WORLD.Abort(7)

    def only_say_so():  # As when SLURM is slow to kill the ranks.
        if os.environ["RANK"] == "1":
            os.write(2, b"application called MPI_Abort(MPI_COMM_WORLD, 7) - process 1\n")

    with farcall.Executor(PAIR, workers=1) as ex:
        real, slow = (ex.options(ranks=2, nodes=2).submit(task).exception(120) for task in (solve, only_say_so))
    assert isinstance(real, farcall.WorkerLost) and "MPI_Abort" in str(real)
    assert "rank 1 on two: it called MPI_Abort" in str(slow)


@pytest.mark.large
def test_each_rank_has_its_own_gpu():
    with farcall.Executor(["local", "slurm"]) as ex:
        task = ex.options(ranks=2, nodes=1, resources={"GPU": 1}).submit(os.getenv, "CUDA_VISIBLE_DEVICES")
        assert task.result(60) == ["0", "1"]


@pytest.mark.parametrize("task", ["reduce", pytest.param("train", marks=pytest.mark.large)])
def test_work_on_two_nodes_survives_the_loss_of_a_rank(tmp_path, task):
    if task == "train":
        pytest.importorskip("torch")
    assert check_survival(tmp_path, task, PAIR, nodes=2) == ("one", "two")


def test_ranks_outlive_their_script(tmp_path):
    body = """
    with executor() as ex:
        task = ex.options(ranks=2, nodes=2).submit(lambda: solve(int(os.environ["RANK"])))
        print(json.dumps(task.result()), file=open("answer.log", "w"))
    """
    study = Study(tmp_path, PAIR)
    try:
        script = study.start(body)
        wait_until(lambda: len(study.starts()) == 2 and study.status()["running"], 60)
        study.kill(script)
        study.open_gate()
        assert study.answer(study.start(body)) == [0, 10]
        assert study.starts() == ["0", "1"]
    finally:
        study.close()


@pytest.mark.large
def test_a_tasks_own_mpiexec_has_the_nodes():
    def solve():
        solver = "from mpi4py.MPI import COMM_WORLD as W; import os; print(W.gather(os.getenv('SLURMD_NODENAME')))"
        mpiexec = os.path.join(os.path.dirname(sys.executable), "mpiexec")
        return subprocess.check_output([mpiexec, sys.executable, "-c", solver], text=True)

    with farcall.Executor(PAIR, workers=1) as ex:
        assert "['one', 'two']" in ex.options(nodes=2).submit(solve).result(60)


@pytest.mark.large
def test_ranks_save_and_move_before_their_jobs_time_limit(tmp_path):
    def count():
        from mpi4py import MPI

        if saved := farcall.restore():
            return saved[0] != os.environ["SLURM_JOB_ID"], saved[1] == int((tmp_path / "step").read_text())
        for step in range(10**6):
            MPI.COMM_WORLD.barrier()
            if MPI.COMM_WORLD.rank == 0:
                (tmp_path / "step").write_text(str(step))
            farcall.checkpoint((os.environ["SLURM_JOB_ID"], step))
            time.sleep(0.2)

    with farcall.Executor("slurm://short", journal=tmp_path / "run.farcall") as ex:
        assert ex.options(ranks=2, nodes=2, check_files=False).submit(count).result(150) == [(True, True)] * 2
