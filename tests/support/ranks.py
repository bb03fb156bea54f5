"""Tasks of several ranks that the tests run both on one node and on two."""

import ast
import textwrap

from .processes import run_script

# Each task kills its rank 1 once, when a checkpoint is sure to have been saved, and says at which step it began.
_SURVIVING = """
    import os, pathlib, signal, sys, time, farcall

    def lose_rank_1_once(first, step):
        time.sleep(0.05)
        if not first and os.environ["RANK"] == "1" and step == 45:
            os.kill(os.getpid(), signal.SIGKILL)

    def reduce():
        from mpi4py import MPI

        first, total = farcall.restore((0, 0))
        for step in range(first, 50):
            total += MPI.COMM_WORLD.allreduce(step * (1 + MPI.COMM_WORLD.rank))
            farcall.checkpoint((step + 1, total))
            lose_rank_1_once(first, step)
        return first, total, os.environ.get("SLURMD_NODENAME")

    def train():
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        model = torch.nn.Linear(1, 1, bias=False)
        first, weights = farcall.restore((0, {"weight": torch.zeros(1, 1)}))
        model.load_state_dict(weights)
        together, optimiser = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 1)
        try:
            for step in range(first, 50):
                optimiser.zero_grad()
                (-together(torch.tensor([[2.0 * step * (1 + dist.get_rank())]]))).sum().backward()
                optimiser.step()
                if dist.get_rank() == 0:
                    farcall.checkpoint((step + 1, model.state_dict()))
                lose_rank_1_once(first, step)
        finally:
            dist.destroy_process_group()
        return first, model.weight.item(), os.environ.get("SLURMD_NODENAME")

    task, backend, nodes = sys.argv[1:]
    with farcall.Executor(backend, workers=2, journal="run.farcall") as ex:
        print(ex.options(ranks=2, nodes=int(nodes) or None).submit(globals()[task]).result())
"""


def check_survival(folder, task, backend, nodes=0):
    """Both tasks add up three times each step. Return the nodes on which the ranks ended."""
    done = run_script(folder, textwrap.dedent(_SURVIVING), task, backend, nodes)
    firsts, totals, names = zip(*ast.literal_eval(done.stdout.splitlines()[-1]), strict=True)
    assert totals == (3 * sum(range(50)),) * 2
    assert 0 < firsts[0] == firsts[1] <= 46
    assert "rank 1" in done.stderr and "it will go on from its checkpoint" in done.stderr
    return names
