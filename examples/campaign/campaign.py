"""Run a program on each input file, then analyse its output files. Run it in this folder, edit something, run again."""

import subprocess
from pathlib import Path

import h5py

import farcall


def solve(case):
    output = Path("out", case.stem + ".h5")
    output.parent.mkdir(exist_ok=True)
    print("solving", case.stem)
    loss = float(subprocess.check_output(["./solver", case]))
    with h5py.File(output, "w") as file:
        file["loss"] = loss
    return output


def analyse(output):
    print("analysing", output.stem)
    with h5py.File(output) as file:
        return output.stem, float(file["loss"][()])


with farcall.Executor(journal="campaign.farcall") as ex:
    solver = ex.options(resources={"memory": "200 MB"}, duration="10s", retries=1, retry_on=OSError)
    outputs = solver.array(solve, sorted(Path("cases").glob("*.in")))
    print(dict(ex.array(analyse, outputs).results()))
