"""The Python blocks of each page run, in order, as one script. Links lead somewhere."""

import contextlib
import re
import textwrap

import pytest

from support import gridengine, slurm
from support.pages import PAGES, blocks
from support.processes import ROOT, run_script, write_script

# What a page takes for granted, and what to check after it.
CONTEXT = {
    "several-engines": (
        """
        executor = farcall.Executor
        farcall.Executor = lambda members, **_: executor(["local", "local"], workers=1, resources={"GPU": 1})
        fit, score, samples = abs, str, [-1]
        """,
        "assert list(scores.results()) == ['1']",
    ),
    "README": ("", "assert runs[-1].result() == 999_999**2"),
    "campaign": (
        f"import shutil; shutil.copytree({str(ROOT / 'examples' / 'campaign')!r}, '.', dirs_exist_ok=True)",
        "assert farcall.read_journal('campaign.farcall')['analyse'][2] == ('thin', 160)\n"
        "assert list(table.loss) == [80, 40, 160] and Path('losses.png').exists()",
    ),
    "search": ("", "assert best == search(seed) == table.result.min() < 1e-6"),
    "results": ("", "assert table.nsmallest(2, 'result.loss').task.tolist() == ['fit[3]', 'fit[1]']"),
    "machine-learning": (
        "",
        "assert len(study.trials) == 20 and (labels[1] == model.predict(X[75:])).all()\n"
        "assert scores.loc[1, 'rbf'] == score({'C': 1, 'kernel': 'rbf'})",
    ),
    "ssh": (
        "import os; os.mkdir('texts'); print('two words', file=open('texts/a.txt', 'w'), flush=True)",
        "assert [output.read_text() for output in outputs] == ['2']",
    ),
    "web-service": (
        f"""
        import contextlib, os, sys
        sys.path.append({str(ROOT / "tests")!r})
        from support import web_service
        os.environ["no_proxy"], services = "127.0.0.1", contextlib.ExitStack()
        port = services.enter_context(web_service.running(seconds=0.05, most_in_a_second=80))
        SERVICE = f"http://127.0.0.1:{{port}}"
        """,
        "assert pause(urllib.error.HTTPError('', 404, '', {}, None), 1) is None\n"
        "with services: assert answers == [n**2 for n in range(100)] and web_service.report_of(port)['calls'] == 100",
    ),
    "slurm": ("simulate, summarise = abs, str", "assert summaries[7].result() == '7'"),
    "gridengine": ("simulate, summarise = abs, str", "assert summaries[7].result() == '7'"),
    "dask": (
        """
        import dask, distributed
        def SLURMCluster(**_):
            return distributed.LocalCluster(processes=False, dashboard_address=None, resources={"GPU": 1, "ssdGB": 100})
        client = distributed.Client(SLURMCluster())
        simulate, sort_on_disk = abs, str
        """,
        "assert client.gather(futures)[7] == '7'; client.shutdown()",
    ),
    "dispy": ("simulate, seeds = abs, [-1]", ""),
    "hyperqueue": (
        """
        import functools
        farcall.Executor = functools.partial(farcall.Executor, resources={"CPU": 4})
        fit, score, samples = abs, str, [-1]
        """,
        "assert list(scores.results()) == ['1']",
    ),
    "journal": ("candidates = range(20)\ndef score(n): return str(n)", "assert scores[17] == '17'"),
    "native-handles": ("open_solver, close_solver = str, print", "assert solver.upper() == 'MODEL.CFG'"),
    "packages": ("", "assert ex.submit(abs, -1).result() == 1"),
    "ray": ("train, configs = abs, [-1]", "assert list(models.results()) == [1]"),
    "what-travels": (
        """
        import sqlite3
        sqlite3.connect("stock.db").executescript("create table crates(kind); insert into crates values ('a');")
        job, big_model, batches, predict = [1], {"k": 2}, ["k"], dict.get
        ex = farcall.Executor(workers=1)
        class Handle: pass
        """,
        "assert (futures[0].result(), ex.submit(count, 'a').result()) == (2, 1)",
    ),
    "your-code": ("", "assert results[3] == ('9', 3)"),
}
MARKS = {"dask": [pytest.mark.engine], "ray": [pytest.mark.engine, pytest.mark.slow]}
MARKS |= dict.fromkeys(["campaign", "ecosystem", "machine-learning", "results", "search"], (pytest.mark.slow,))
MARKS |= dict.fromkeys(["concurrency", "ranks", "web-service"], (pytest.mark.slow,))
SCHEDULERS = {"slurm": slurm, "moving": slurm, "gridengine": gridengine}
MARKS |= {name: scheduler.MARKS for name, scheduler in SCHEDULERS.items()}
# test_recipes.py runs these, and also kills, edits and resumes them.
RECIPES = "adaptive", "first-steps", "mpi", "optuna"
EXAMPLES = [name for name, page in PAGES.items() if blocks(page) and name not in RECIPES]


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in EXAMPLES])
def test_the_examples_run(name, tmp_path, tmp_path_factory):
    write_script(tmp_path, "def fit(table, seed): return table, seed", "lab/model.py")
    write_script(tmp_path, "9", "tables/prices.csv")
    before, after = CONTEXT.get(name, ("", ""))
    # The addresses in the docs are made up. Each engine's own tests connect to a real one.
    body = re.sub(r'"(dask|ray|hq|dispy|ssh)://[^"]*"', '"local"', "\n".join(blocks(PAGES[name])))
    options = ["--random-ids"] if name == "moving" else []  # It starts MPI.
    with SCHEDULERS[name].cluster(tmp_path_factory, *options) if name in SCHEDULERS else contextlib.nullcontext():
        run_script(tmp_path, "\n".join(["import farcall", textwrap.dedent(before), body, after]))


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, _, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(#([^)]*))?\)", PAGES[name].read_text()):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = PAGES["README"].read_text()
    assert [name for name, page in PAGES.items() if f"({page.relative_to(ROOT)})" not in readme] == ["README"]
