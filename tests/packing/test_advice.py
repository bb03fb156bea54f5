"""Advice fits the place of the culprit, and a bad argument is named."""

import functools
import hashlib
import pathlib
import socket
import sqlite3

import pytest

import farcall
from farcall.cli import main
from farcall.packing.parts import pack


@pytest.fixture
def db():
    connection = sqlite3.connect(":memory:")
    yield connection
    connection.close()


def refusal(obj, name="argument"):
    with pytest.raises(farcall.PackError) as caught:
        pack(obj, roots=lambda: [(name, obj)])
    return caught.value


@pytest.mark.parametrize("name", ["the result", "the exception", "the result's class Model"])
def test_what_comes_back_cannot_be_built_on_the_worker(db, name):
    with socket.socket() as link:
        for culprit in db, link, OSError([db]), hashlib.md5():
            assert "per_worker" in refusal(culprit).advice
            assert "plain data" in refusal(culprit, name).advice and "per_worker" not in str(refusal(culprit, name))
    assert "list(items)" in refusal((n for n in ()), name).advice


def test_a_factory_is_told_to_make_it_itself(db):
    for handle in farcall.per_worker(lambda: db), farcall.per_worker(list, [db]), farcall.per_worker(dict, db=db):
        for advice in refusal([handle]).advice, farcall.check(handle).problems[0].advice:
            assert "Have the factory make this" in advice and "per_worker" not in advice


def test_a_decorator_is_told_apart_from_the_function_under_it(db):
    def logged(function, log):
        return functools.wraps(function)(lambda: (log, function()))

    class Logged:
        def __init__(self, function, log):
            functools.update_wrapper(self, function)
            self.log = log

        def __call__(self):
            return self.__wrapped__()

    for decorate in logged, Logged:
        advice = refusal(logged(decorate(lambda: 1, db), None)).advice
        assert "decorator holds this" in advice and "per_worker" not in advice
        assert "per_worker" in refusal(decorate(lambda: db, None)).advice


def test_an_executor_has_its_own_reason_and_no_error_names_an_internal_class(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    with farcall.Executor(workers=1, progress=False, journal=tmp_path / "job") as ex:
        for part in ex, ex.options(retries=1), ex.submit, lambda: ex:
            (problem,) = farcall.check(part).problems
            assert "a task cannot submit" in problem.reason and "per_worker" not in problem.advice
        future = ex.submit(abs, -3)
        for part, name in (ex.options(retries=1), "Executor"), (future, "Future"):
            assert farcall.check(part).problems[0].path == name
    assert (
        dict(farcall.read_journal("~/job")["abs"]) == dict(farcall.read_journal(pathlib.Path("~/job"))["abs"]) == {0: 3}
    )
    assert main(["status", "~/job"]) == main(["report", "~/job"]) == main(["report", "~/job", "-o", "~/page"]) == 0
    assert (tmp_path / "job.html").exists() and (tmp_path / "page").exists()


CALLS = {
    "data": farcall.loads,
    "factory": farcall.per_worker,
    "close": lambda value: farcall.per_worker(list, close=value),
    "cls": lambda value: farcall.register(value, repr),
    "reduce": lambda value: farcall.register(Exception, value),
    "name": farcall.locate,
    "client": farcall.install,
    "journal": farcall.read_journal,
}


@pytest.mark.parametrize("argument", CALLS)
def test_an_argument_of_the_wrong_type_is_named(argument):
    for value, shown in (3, "int"), ([], "list"), (farcall.index(3) + 1, "index"):
        kind = farcall.UnpackError if argument == "data" else TypeError
        with pytest.raises(kind, match=f"^{argument} must be .*, not {shown}$"):
            CALLS[argument](value)


def test_other_bad_arguments_are_named():
    class Undecided:
        def __bool__(self):
            raise ValueError

    with pytest.raises(TypeError, match=r"^trial must be"):
        farcall.check(1, Undecided())
    with pytest.raises(TypeError, match=r"^n, the size of an index, must be"):
        farcall.index(2.5)
    with pytest.raises(ValueError, match=r"^cls cannot be int"):
        farcall.register(int, repr)
    for argument in "name", "journal":
        with pytest.raises(ValueError, match=f"^{argument} must be a path without"):
            CALLS[argument]("a\0")
        with pytest.raises(TypeError, match=f"^{argument} must be a path.*not bytes"):
            CALLS[argument](b"a")
    assert farcall.loads(memoryview(farcall.dumps(1))) == 1
