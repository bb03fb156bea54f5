"""The advice in the guide to long searches, followed with the guide's own script."""

import csv
import itertools
import random
import re
import shlex

import pytest

import farcall as library

from support.commands import farcall, status_of
from support.forecasts import dry_run
from support.processes import ROOT, wait_until, write_script

pytestmark = pytest.mark.large

GUIDE = (ROOT / "docs" / "guides" / "search.md").read_text()
SCRIPT = (
    re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1]
    .replace("20_000", "20")
    .replace("1e-6", "float(sys.argv[1])")
    .replace("import random", "import random, sys")
    .replace("buffersize=20", "buffersize=2")
    .replace('journal="search.farcall"', 'journal="search.farcall", workers=1')
    .replace("    return best", "    print(seed, file=open('hits.csv', 'a'), flush=True)\n    return best")
)


def plain_search(goal):
    """Return the best value of each seed, up to the one that is good enough."""
    values = []
    for generator in map(random.Random, itertools.count()):
        values.append(min(generator.random() for _ in range(20)))
        if values[-1] < goal:
            return values


def test_an_edit_is_forecast_and_kept_through_a_trial_and_the_hits_are_in_the_journal(tmp_path):
    def search(goal):
        assert f"seed {len(plain_search(goal)) - 1}" in farcall("run", "search.py", goal, cwd=tmp_path).stdout

    expected, hits = plain_search(0.002), tmp_path / "hits.csv"
    assert len(expected) > len(plain_search(0.5)) + 3
    write_script(tmp_path, SCRIPT, "search.py")
    search(0.002)
    hits.unlink()
    write_script(tmp_path, SCRIPT.replace("step + 1", "1 + step"), "search.py")
    assert "has changed" in dry_run("search.py", 0.002, cwd=tmp_path).reasons["search", 0]
    farcall(*shlex.split(re.search(r"^farcall (keep .*)", GUIDE, re.MULTILINE)[1], comments=True), cwd=tmp_path)
    search(0.5)
    total, *parts = dry_run("search.py", 0.002, cwd=tmp_path).counts["search"]
    assert total == sum(parts) and parts[0] >= len(expected)
    search(0.002)
    assert all(int(seed) >= len(expected) for seed in (hits.read_text().split() if hits.exists() else ()))
    farcall("export", "search.farcall", "search", "-o", "search.csv", cwd=tmp_path)
    rows = csv.DictReader((tmp_path / "search.csv").read_text().splitlines())
    assert [float(row["result"]) for row in itertools.islice(rows, len(expected))] == expected

    search(0.5)
    dropped = re.search(r"Dropped (\d+)", farcall("prune", "search.farcall", cwd=tmp_path).stdout)[1]
    assert int(dropped) >= len(expected)
    assert dry_run("search.py", 0.002, cwd=tmp_path).counts["search"][1] < len(expected)


def test_a_search_without_a_goal_is_cancelled_and_then_not_pruned(tmp_path):
    write_script(tmp_path, SCRIPT, "search.py")
    journal = tmp_path / "search.farcall"
    farcall("run", "--detach", "search.py", 0, cwd=tmp_path)
    try:
        wait_until(lambda: (tmp_path / "hits.csv").exists(), 60)
    finally:
        farcall("cancel", journal)
    assert status_of(journal)["state"] == "interrupted"
    assert "did not finish" in farcall("prune", journal, status=2).stderr


def test_without_order_the_others_go_on_past_a_candidate_that_hangs(tmp_path):
    def search(seed):
        if not seed:
            wait_until((tmp_path / "go").exists, 60)
        return seed

    with library.Executor("local", workers=2, progress=False) as ex:
        results = ex.map(search, range(30), buffersize=4, ordered=False)
        assert sorted(itertools.islice(results, 29)) == list(range(1, 30))
        (tmp_path / "go").touch()
        assert list(results) == [0]
