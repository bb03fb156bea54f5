"""A GPU stage and then an SSD stage, on SLURM jobs of two shapes. Run it on a login node."""

import os

import farcall


def simulate(seed):
    return f"seed {seed}: simulated in job {os.environ['SLURM_JOB_ID']} on GPU {os.environ['CUDA_VISIBLE_DEVICES']}"


def sort_on_disk(run):
    return f"{run}, sorted in job {os.environ['SLURM_JOB_ID']}"


with farcall.Executor("slurm", time="10m") as ex:
    runs = ex.options(resources={"GPU": 1}).array(simulate, range(8))
    lines = ex.options(resources={"ssd": 100, "memory": "2 GB"}).array(sort_on_disk, runs)
    print(*lines.results(), sep="\n")
