"""Train one model on two ranks with torch, and go on from a checkpoint if either is lost.

python examples/train_on_ranks.py
FARCALL_BACKEND=slurm python examples/train_on_ranks.py NODES
"""

import sys

import farcall


def train(steps):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.Linear(3, 1, bias=False)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    first = 0
    if saved := farcall.restore():
        first = saved["step"]
        model.load_state_dict(saved["model"])
        optimiser.load_state_dict(saved["optimiser"])
    together = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(first, steps):
        inputs = torch.randn(32, 3)
        loss = (together(inputs)[:, 0] - inputs @ torch.tensor([2.0, -1.0, 0.5])).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        farcall.checkpoint({"step": step + 1, "model": model.state_dict(), "optimiser": optimiser.state_dict()})
    dist.destroy_process_group()
    return [round(weight, 3) for weight in model.weight[0].tolist()]


if __name__ == "__main__":
    nodes = int(sys.argv[1]) if len(sys.argv) > 1 else None
    with farcall.Executor(workers=2) as ex:
        for rank, weights in enumerate(ex.options(ranks=2, nodes=nodes).submit(train, 300).result()):
            print(f"rank {rank} has learned {weights}")
