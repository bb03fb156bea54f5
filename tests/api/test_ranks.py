"""Tasks of several ranks on one node, with real MPI. Those on two nodes are in test_slurm_ranks.py."""

import ctypes
import logging
import os
import re
import signal
import socket
import sys
import time

import psutil
import pytest

import farcall
from farcall.system.processes import has_ended

from support import commands
from support.processes import ROOT, run_python, run_script, wait_until, write_script
from support.ranks import check_survival

pytestmark = pytest.mark.slow
large = pytest.mark.large


@pytest.fixture(scope="module")
def ex():
    with farcall.Executor(workers=4, resources={"CPU": 6, "GPU": 4}, progress=False) as executor:
        yield executor


def rank():
    return int(os.environ["RANK"])


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def note_pid_and_wait(folder):
    (folder / f"{os.getpid()}.pid").touch()
    time.sleep(300)


def pids_in(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


def fake_mpiexec(folder, lines):
    """Return a Python that has these shell lines beside it as its `mpiexec`."""
    (folder / "bin").mkdir()
    (folder / "bin" / "mpiexec").write_text(f"#!/bin/sh\n{lines}\n")
    (folder / "bin" / "mpiexec").chmod(0o755)
    (folder / "bin" / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (folder / "bin" / "python").chmod(0o755)
    return str(folder / "bin" / "python")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"ranks": 0}, ValueError, "ranks must be a whole number above zero"),
        ({"ranks": "4"}, TypeError, "ranks must be a whole number"),
        ({"ranks": True}, TypeError, "as in ranks=8"),
        ({"nodes": 1.5}, TypeError, "nodes must be a whole number"),
        ({"ranks": 2, "nodes": 3}, ValueError, "ranks=2 cannot fill nodes=3"),
        ({"rank": 2}, TypeError, "Did you mean 'ranks'"),
        ({"ranks": 4, "resources": {"CPU": 2}}, farcall.ResourceError, "no worker offers {CPU: 8}"),
        ({"ranks": 7}, farcall.ResourceError, "for 7 ranks together"),
        ({"ranks": 24}, farcall.ResourceError, 'write resources={"CPU": 0.25}'),
        ({"resources": {"ranks": 2}}, farcall.ResourceError, "write options(ranks=2)"),
        ({"rate_limit": "2/s"}, TypeError, "Did you mean 'rate'"),
        ({"ranks": 5, "resources": {"CPU": 0, "GPU": 0.6}}, farcall.ResourceError, "GPU: 5"),
    ],
)
def test_what_cannot_run_is_refused_at_once(ex, options, error, words):
    with pytest.raises(error) as raised:
        ex.options(**options).submit(abs, 1)
    assert words in str(raised.value)


def test_a_lack_of_gpus_gets_no_advice_on_cpus(ex):
    with pytest.raises(farcall.ResourceError, match=r"for 5 ranks together$"):
        ex.options(ranks=5, resources={"GPU": 1}).submit(abs, 1)


def test_one_node_gives_its_cpus_to_a_programs_ranks_on_any_back_end(ex):
    names = "OMP_NUM_THREADS", "MKL_NUM_THREADS"
    assert list(ex.options(nodes=1, resources={"CPU": 3}).map(os.getenv, names)) == ["1", "1"]


def test_ranks_can_be_taken_back(ex):
    again = ex.options(ranks=8).options(ranks=None)
    assert again.submit(lambda: {"RANK", "FARCALL_RANKS"} & os.environ.keys()).result() == set()


@large
def test_each_row_has_one_world_of_its_own(ex):
    rows = ex.options(ranks=3).map(lambda n: (world().rank, rank(), world().allreduce(n * world().rank)), [1, 10])
    assert list(rows) == [[(r, r, 3 * n) for r in range(3)] for n in (1, 10)]


@pytest.mark.parametrize(
    ("ranks", "resources", "threads", "devices"),
    [(2, {"CPU": 3, "GPU": 2}, "3", ["0,1", "2,3"]), pytest.param(3, {"GPU": 0.4}, "1", ["0", "0", "1"], marks=large)],
)
def test_threads_and_devices_are_each_ranks_own(ex, ranks, resources, threads, devices):
    options = ex.options(resources=resources).options(ranks=ranks)
    seen = options.submit(lambda: (os.environ["OMP_NUM_THREADS"], os.environ["CUDA_VISIBLE_DEVICES"])).result()
    assert seen == [(threads, own) for own in devices]


@large
def test_a_rank_that_raises_stops_those_that_wait_for_it(ex, tmp_path):
    def solve():
        (tmp_path / f"{os.getpid()}.pid").touch()
        world().barrier()
        if rank() == 1:
            raise KeyError("pressure")
        world().barrier()

    error = ex.options(ranks=2, retries=1).submit(solve).exception()
    assert isinstance(error, KeyError) and "Rank 1 of 2 raised this." in error.__notes__
    assert len(pids_in(tmp_path)) == 4 and all(map(has_ended, pids_in(tmp_path)))


@large
def test_a_value_that_cannot_travel_names_its_rank(ex):
    error = ex.options(ranks=2).submit(lambda: rank() and socket.socket()).exception()
    assert isinstance(error, farcall.PackError) and "Rank 1 of 2 raised this." in error.__notes__


@large
def test_limits_and_a_backoff_function_count_tasks_and_not_their_ranks(ex, tmp_path):
    def solve(name):
        tried = tmp_path / f"{name} {rank()}"
        if rank() == 1 and not tried.exists() and name == "a":
            tried.touch()
            raise ConnectionError
        began = time.monotonic()
        time.sleep(0.3)
        return os.getpid(), began, time.monotonic()

    limited = ex.options(ranks=2, concurrency=1, rate="1/0.1s", retries=1, backoff=lambda error, attempt: 0)
    first, second = sorted(limited.map(solve, "ab"), key=lambda ranks: ranks[0][1])
    assert len({pid for pid, _, _ in first + second}) == 4
    assert max(ended for _, _, ended in first) < min(began for _, began, _ in second)


@large
def test_a_dry_run_takes_ranks_on_nodes(tmp_path):
    source = """
        import farcall
        with farcall.Executor("slurm", journal="run.farcall") as ex:
            ex.options(ranks=4, nodes=2).submit(abs, 1)
    """
    printed = commands.farcall("run", "--dry-run", write_script(tmp_path, source), cwd=tmp_path).stdout
    assert "no result is recorded for it" in printed


@large
def test_the_stack_shows_each_rank_and_a_replay_is_a_plain_call(tmp_path):
    def wait_here():
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    def solve():
        if "RANK" not in os.environ:
            return "not a rank"
        if os.environ["RANK"] == "1":
            wait_here()
            raise ValueError

    with farcall.Executor(workers=2, journal=tmp_path / "run.farcall") as ex:
        task = ex.options(ranks=2).submit(solve)
        try:
            wait_until(lambda: "in wait_here" in commands.farcall("stack", tmp_path / "run.farcall").stdout, 60)
        finally:
            (tmp_path / "go").touch()
        assert isinstance(task.exception(), ValueError)
        assert farcall.replay(task) == "not a rank"


@large
def test_a_crash_is_the_cause_and_not_what_its_peer_raises(ex):
    def solve():
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if rank() == 0:
            socket.create_server(address).accept()[0].recv(1)
            raise ConnectionError("its peer has gone")
        while (peer := socket.socket()).connect_ex(address):
            peer.close()
            time.sleep(0.01)
        os.abort()

    error = ex.options(ranks=2).submit(solve).exception()
    assert isinstance(error, farcall.WorkerLost)
    assert "rank 1: its process was ended by SIGABRT" in str(error) and str(error).endswith("in solve")


def test_a_timeout_and_a_cancellation_stop_all_ranks(ex, tmp_path):
    def hang():
        time.sleep(300)

    late = ex.options(ranks=2, timeout=0.3).submit(lambda: hang() if rank() else time.sleep(300)).exception()
    assert re.search(r"Rank 0:\n.* in <lambda>\n Rank 1:\n.* in <lambda>\n.* in hang$", str(late))
    assert isinstance(late, farcall.TaskTimeout) and re.search(r"rank \d: it ran longer than its timeout", str(late))
    task = ex.options(ranks=2).submit(note_pid_and_wait, tmp_path)
    wait_until(lambda: len(pids_in(tmp_path)) == 2)
    farcall.cancel([task])
    wait_until(lambda: all(map(has_ended, pids_in(tmp_path))))


@large
def test_the_loss_of_a_ranks_supervisor_runs_the_task_again(ex, tmp_path):
    def solve():
        if not (tmp_path / "killed").exists():
            world().barrier()
            if rank() == 1:
                (tmp_path / "killed").touch()
                os.kill(os.getppid(), signal.SIGKILL)
            note_pid_and_wait(tmp_path)
        return rank()

    assert ex.options(ranks=2).submit(solve).result() == [0, 1]
    wait_until(lambda: all(map(has_ended, pids_in(tmp_path))))


def test_output_and_log_records_are_labelled(ex, capfd, caplog):
    def talk():
        print("two\nlines from", rank())
        os.write(2, b"drawn over\rwithout an end")
        logging.getLogger("solver").warning("step %d", 7)

    ex.options(ranks=2).submit(talk).result()
    out, err = capfd.readouterr()
    for number in 0, 1:
        assert f"[rank {number}] two\n" in out and f"[rank {number}] lines from {number}\n" in out
        assert f"[rank {number}] without an end\n" in err
        assert f"[rank {number}] step 7" in caplog.messages


def start_mpi_as_an_extension_would():
    return ctypes.CDLL(os.path.join(sys.prefix, "lib", "libmpi.so.12")).MPI_Init(None, None)


@large
def test_an_mpi_that_an_extension_has_started_passes_if_it_is_whole(ex):
    assert ex.options(ranks=2).submit(start_mpi_as_an_extension_would).result() == [0, 0]


@large
def test_a_group_of_torchs_that_lacks_ranks_fails(ex):
    pytest.importorskip("torch")

    def train():
        import torch.distributed as dist

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    assert "this task has 2 ranks, but torch.distributed sees 1" in str(ex.options(ranks=2).submit(train).exception())


@large
def test_the_journal_sees_all_that_torchs_ranks_use(tmp_path):
    pytest.importorskip("torch")
    source = """
        import farcall

        def train():
            import torch.distributed as dist
            dist.init_process_group("gloo")
            print("training")
            dist.destroy_process_group()

        with farcall.Executor(workers=2, journal="run.farcall") as ex:
            ex.options(ranks=2).submit(train).result()
    """
    assert "training" in run_script(tmp_path, source).stdout
    (tmp_path / "unrelated.csv").write_text("1")
    assert "training" not in run_script(tmp_path, source).stdout


@large
def test_mpi_abort_counts_as_a_crash(ex):
    error = ex.options(ranks=2).submit(lambda: world().Abort(7) if rank() else world().barrier()).exception()
    assert isinstance(error, farcall.WorkerLost) and "lost 3 times" in str(error) and "by MPI_Abort" in str(error)


@pytest.mark.parametrize(
    "task",
    [lambda: world().allreduce(1), pytest.param(start_mpi_as_an_extension_would, marks=large)],
    ids=["mpi4py", "native"],
)
def test_ranks_that_form_separate_worlds_fail(tmp_path, monkeypatch, task):
    # This starts ranks as another MPI's launcher would, in a way that this library does not understand.
    lines = 'shift 2; for rank in 0 1; do OMPI_COMM_WORLD_RANK=$rank "$@" & done; wait'
    monkeypatch.setattr(sys, "executable", fake_mpiexec(tmp_path, lines))
    with farcall.Executor(workers=2) as ex:
        error = ex.options(ranks=2).submit(task).exception()
    assert isinstance(error, farcall.FarcallError) and "this task has 2 ranks, but MPI sees 1" in str(error)


@large
def test_a_launcher_that_fails_is_quoted(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", fake_mpiexec(tmp_path, "echo no licence >&2; exit 3"))
    with farcall.Executor(workers=2) as ex:
        error = ex.options(ranks=2).submit(rank).exception()
    assert "exited with status 3 when 0 of its 2 ranks had started" in str(error) and "no licence" in str(error)


@large
def test_ranks_need_no_mpi(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", fake_mpiexec(tmp_path, ""))
    (tmp_path / "bin" / "mpiexec").unlink()
    with farcall.Executor(workers=2, env={"PATH": str(tmp_path)}) as ex:
        assert ex.options(ranks=2).submit(rank).result() == [0, 1]


@large
def test_ranks_end_with_a_script_that_is_killed(tmp_path):
    source = """
        import os, pathlib, signal, time, farcall

        def wait(script):
            from mpi4py import MPI
            pathlib.Path(f"{os.getpid()}.pid").touch(), pathlib.Path(f"{os.getppid()}.pid").touch()
            MPI.COMM_WORLD.barrier()
            os.kill(script, signal.SIGKILL)
            time.sleep(300)

        farcall.Executor(workers=2).options(ranks=2).submit(wait, os.getpid()).result()
    """
    assert run_script(tmp_path, source, check=False).returncode == -signal.SIGKILL
    assert len(pids_in(tmp_path)) == 4
    wait_until(lambda: all(map(has_ended, pids_in(tmp_path))))


@large
def test_nothing_is_left_open_or_on_disk(tmp_path):
    with farcall.Executor(workers=2) as ex:
        before = psutil.Process().num_fds()
        result = ex.options(ranks=2).submit(lambda: bytes([rank()]) * (4 << 20))
        assert [(value[0], len(value)) for value in result.result()] == [(0, 4 << 20), (1, 4 << 20)]
        assert sum(path.stat().st_size for path in ex._run.store.folder.glob("r*")) < 9 << 20
        assert psutil.Process().num_fds() <= before + 2


@large
def test_in_a_seeded_script_each_rank_draws_its_own_numbers(tmp_path):
    source = """
        import os, random, farcall, numpy

        def draw(rng):
            return random.random(), rng.spawn(3)[int(os.environ["RANK"])].random()

        random.seed(1)
        with farcall.Executor(workers=3) as ex:
            print(*sum(ex.options(ranks=3).submit(draw, numpy.random.default_rng(2)).result(), ()))
    """
    numbers = run_script(tmp_path, source).stdout
    assert len(set(numbers.split())) == 6 and run_script(tmp_path, source).stdout == numbers


@large
def test_a_seeded_task_that_depends_on_another_is_reused(tmp_path):
    source = """
        import os, random, sys, farcall

        def draw(_):
            print("drawing", file=sys.stderr)
            return int(os.environ["RANK"]) and random.random()

        random.seed(int(sys.argv[1]))
        with farcall.Executor(workers=2, journal="run.farcall") as ex:
            print(ex.options(ranks=2).submit(draw, ex.submit(abs, 1)).result())
    """
    assert ["drawing" in run_script(tmp_path, source, seed).stderr for seed in (1, 1, 2)] == [True, False, True]


def test_a_file_that_only_the_second_rank_has_read_counts(tmp_path):
    def run():
        with farcall.Executor(workers=1, resources={"CPU": 2}, journal=tmp_path / "run.farcall") as ex:
            return ex.options(ranks=2).submit(read).result()[1]

    def read():
        return (tmp_path / f"part{os.environ['RANK']}").read_text(), os.getpid()

    (tmp_path / "part0").write_text("a")
    (tmp_path / "part1").write_text("b")
    assert run() == run()
    (tmp_path / "part1").write_text("edited")
    assert run()[0] == "edited"


@large
def test_a_result_holds_while_the_ranks_and_all_their_files_are_the_same(tmp_path):
    source = """
        import os, pathlib, sys, farcall

        def solve():
            from mpi4py import MPI
            world = MPI.COMM_WORLD
            print("solving", file=sys.stderr)
            total = world.allreduce(int(pathlib.Path(f"part{world.rank}").read_text()))
            # The ranks make one folder, and take turns with one file.
            os.makedirs("out", exist_ok=True)
            for turn in range(world.size):
                if turn == world.rank:
                    before = pathlib.Path("out/turns").read_text() if turn else ""
                    pathlib.Path("out/turns").write_text(before + str(turn))
                world.barrier()
            return total

        with farcall.Executor(workers=2, journal="run.farcall") as ex:
            print(ex.options(ranks=int(sys.argv[1])).submit(solve).result())
    """

    def run(ranks=2):
        done = run_script(tmp_path, source, ranks)
        return done.stdout.strip(), "solving" in done.stderr

    (tmp_path / "part0").write_text("1")
    (tmp_path / "part1").write_text("2")
    assert run() == ("[3, 3]", True)
    assert run() == ("[3, 3]", False)
    (tmp_path / "part1").write_text("20")
    assert run() == ("[21, 21]", True)
    (tmp_path / "out" / "turns").unlink()
    assert run() == ("[21, 21]", True)
    assert run(ranks=1) == ("[1]", True)


@large
def test_a_checkpoint_holds_only_while_the_files_of_the_other_ranks_do(tmp_path):
    source = """
        import os, pathlib, random, sys, time, farcall

        def solve():
            rank = os.environ["RANK"]
            part, saved = pathlib.Path(f"part{rank}").read_text(), farcall.restore()
            if os.environ["FARCALL_TEST_STEP"] == "look":
                raise LookupError(saved)
            while not saved:
                if rank == "0":
                    farcall.checkpoint(("state", random.random()))
                time.sleep(0.01)
            return saved[0], random.random()

        random.seed(1)
        with farcall.Executor(workers=2, journal="run.farcall") as ex:
            task = ex.options(ranks=2).submit(solve)
            while os.environ["FARCALL_TEST_STEP"] == "save":
                if task._need.checkpoints:
                    sys.exit()
                time.sleep(0.01)
            print(task.exception() or task.result())
    """

    def run(step):
        return run_script(tmp_path, source, env={"FARCALL_TEST_STEP": step}).stdout.strip()

    (tmp_path / "part0").write_text("1")
    (tmp_path / "part1").write_text("2")
    run("save")
    (tmp_path / "part1").write_text("20")
    assert run("look") == "None"
    run("save")
    (state, number), (same_state, other_number) = eval(run("go on"))
    assert state == same_state == "state" and number != other_number


@large
def test_a_reduction_survives_the_loss_of_a_rank(tmp_path):
    check_survival(tmp_path, "reduce", "local")


@large
def test_the_training_example(tmp_path):
    pytest.importorskip("torch")
    printed = run_python(ROOT / "examples" / "train_on_ranks.py", cwd=tmp_path).stdout
    assert printed == "rank 0 has learned [2.0, -1.0, 0.5]\nrank 1 has learned [2.0, -1.0, 0.5]\n"


@large
def test_the_rank_that_ends_torchs_group_on_its_way_out_is_the_cause(ex):
    pytest.importorskip("torch")

    def train():
        import torch.distributed as dist

        dist.init_process_group("gloo")
        try:
            dist.barrier()
            if rank() == 1:
                raise OverflowError("the loss")
            dist.barrier()
        finally:
            dist.destroy_process_group()
            time.sleep(0.1 * rank())

    assert isinstance(ex.options(ranks=2).submit(train).exception(), OverflowError)
