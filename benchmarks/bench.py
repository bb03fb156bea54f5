"""farcall, untuned, beside the best that its peers can do by hand. Two workers each; every result is checked."""

import argparse
import os
from pathlib import Path

import client_costs
import on_a_service
import on_clusters
import on_journal
import on_local
import on_shapes
import on_shared_folder
import on_slurm
import on_ssh
from timing import Table

GROUPS = {
    "shapes": on_shapes.run,
    "local": on_local.run,
    "journal": on_journal.run,
    "service": on_a_service.run,
    "dask": on_clusters.on_dask,
    "ray": on_clusters.on_ray,
    "hyperqueue": on_clusters.on_hyperqueue,
    "dispy": on_clusters.on_dispy,
    "slurm": on_slurm.run,
    "ssh": on_ssh.run,
    "file-calls": on_shared_folder.file_calls,
    "rounds": on_shared_folder.rounds,
    "adopting": on_shared_folder.adopting,
    "packing": client_costs.packing,
    "starting": client_costs.starting,
    "growth": client_costs.growth,
    "feeding": client_costs.feeding,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument(
        "--only", action="append", help="of shapes, local, journal, dask and ray: the workloads that hold this word"
    )
    parser.add_argument("--runs", type=int, default=5, help="alternating runs to take the median of")
    parser.add_argument("--scale", type=float, default=1, help="shrinks every workload, to check that it runs")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    # The engines' own workers import the tasks from here.
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent)
    table = Table(options.runs, options.scale, options.only)
    print("| Workload | Against | farcall | Peer | Ratio |\n|---|---|---|---|---|", flush=True)
    for group in options.groups or GROUPS:
        GROUPS[group](table)
