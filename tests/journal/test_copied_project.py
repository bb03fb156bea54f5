"""The outputs of a copied project are searched for the original's folder once, and again only after a change."""

import types

import pytest

from farcall.journal.files import copied_project
from farcall.journal.files.copied_project import CopiedProject
from farcall.system.file_states import state_of, time_to_settle

from support.processes import wait_until

OUTPUTS = ["@/deck", "@/table", "@/empty", "@/missing"]


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """A copy of a project. Its `resume` gives the outputs that lead back, and how many files it took to know."""
    original, root, values = (tmp_path.resolve() / name for name in ("original", "copy", "values"))
    for folder in original, root, values:
        folder.mkdir()
    search, searched = copied_project._holds_text, []
    monkeypatch.setattr(copied_project, "_holds_text", lambda *args: searched.append(args) or search(*args))

    def write(name, text):
        (root / name).write_text(text)
        wait_until(lambda: not time_to_settle(state_of(str(root / name))))

    def resume():
        searched.clear()
        project = CopiedProject(types.SimpleNamespace(root=str(root), values=values))
        found = project.leading_back(str(original), OUTPUTS)
        project.save()
        return found, len(searched)

    write("deck", f"include {original}/input")
    write("table", "1 2 3")
    write("empty", "")
    return types.SimpleNamespace(original=original, values=values, write=write, resume=resume)


def test_a_resume_reads_only_the_outputs_that_have_changed(copy):
    assert copy.resume() == ({"@/deck"}, 2)
    assert copy.resume() == ({"@/deck"}, 0)
    copy.write("table", f"{copy.original}/input")
    assert copy.resume() == ({"@/deck", "@/table"}, 1)


def test_a_damaged_cache_costs_only_the_reading(copy):
    copy.resume()
    (cache,) = copy.values.iterdir()
    cache.write_bytes(cache.read_bytes()[:-9])
    assert copy.resume() == ({"@/deck"}, 2)


def test_a_project_that_has_moved_reads_nothing(copy):
    copy.original.rmdir()
    assert copy.resume() == (set(), 0)
