"""A GPU stage and then an SSD stage, on two kinds of SLURM job.

Run it on a login node, with your site's queue names in `KINDS`. To try it on one machine, as root:

    python scripts/loopback_only.py python scripts/with_slurm.py python examples/slurm_stages.py
"""

import os
import time

from dask_jobqueue import SLURMCluster

import farcall

# Add what makes SLURM give a job that hardware, such as queue="gpu", job_extra_directives=["--gres=gpu:1"].
KINDS = {
    "gpu": {"worker_extra_args": ["--resources", "GPU=1"]},
    "ssd": {"worker_extra_args": ["--resources", "ssdGB=200"]},
}


def start_jobs(cluster, kinds):
    """One job of each kind. `SLURMCluster.scale` knows only one."""
    for name, options in kinds.items():
        cluster.worker_spec[name] = {
            **cluster.new_spec,
            "options": {**cluster.new_spec["options"], **options},
        }
    cluster.scale(len(kinds))


def simulate(seed):
    time.sleep(0.2)
    return {"seed": seed, "job": os.environ["SLURM_JOB_ID"], "device": os.environ["CUDA_VISIBLE_DEVICES"]}


def sort_on_disk(run):
    time.sleep(0.2)
    return (
        f"seed {run['seed']}: simulated in job {run['job']} on GPU {run['device']}, "
        f"sorted in job {os.environ['SLURM_JOB_ID']}"
    )


if __name__ == "__main__":
    with SLURMCluster(cores=4, processes=1, memory="4GB", walltime="00:10:00") as cluster:
        start_jobs(cluster, KINDS)
        with farcall.Executor(cluster) as ex:
            runs = ex.options(resources={"GPU": 1}).array(simulate, range(8))
            lines = ex.options(resources={"ssdGB": 100}).array(sort_on_disk, runs)
            for line in lines.results():
                print(line)
