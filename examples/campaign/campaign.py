"""Run a program on each input file, then analyse its output files. Run it in this folder, edit something, run again."""

import subprocess
from pathlib import Path

import farcall


def solve(case):
    output = Path("out", case.stem + ".txt")
    output.parent.mkdir(exist_ok=True)
    print("solving", case.stem)
    subprocess.run(["./solver", case, output], check=True)
    return output


def analyse(output):
    print("analysing", output.stem)
    return output.stem, float(output.read_text())


with farcall.Executor(journal="campaign.farcall") as ex:
    solver = ex.options(resources={"memory": "200 MB"}, duration="10s", retries=1, retry_on=OSError)
    outputs = solver.array(solve, sorted(Path("cases").glob("*.in")))
    print(dict(ex.array(analyse, outputs).results()))
