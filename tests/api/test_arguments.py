import datetime
import inspect
import os

import pytest

import farcall
from farcall.api import keywords


@pytest.mark.parametrize(
    "given",
    [
        *({name: value} for name in ("workers", "max_workers", "max_tasks_per_child") for value in ("2", 1.5, 0)),
        *({"reconnect_timeout": value} for value in (None, -1, "soon", float("nan"))),
        *({"env": value} for value in ("A=1", ["A=secret"], {"A": 1}, {"A": "secret\0"}, {1: "secret"}, 3)),
        *({"journal": value} for value in (3, True, b"x", "a\0")),
        {"initializer": "setup"},
        {"initargs": 3},
        {"resources": 3},
        {"files": 3},
    ],
    ids=str,
)
def test_a_bad_argument_of_the_executor_is_named(given):
    with pytest.raises((TypeError, ValueError), match=next(iter(given))) as caught:
        farcall.Executor(**given)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "given",
    [
        *({"retries": value} for value in ("2", 1.5, -1, None)),
        *({name: value} for name in ("timeout", "backoff") for value in ([], -1, "5 parsecs", "1h or so")),
        *({"retry_on": value} for value in ("OSError", OSError(), int, (OSError, 3))),
        {"name": 3},
        {"after": 3},
        {"resources": "GPU"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(ex, given):
    with pytest.raises((TypeError, ValueError), match=next(iter(given))):
        ex.options(**given)


def test_bad_arguments_of_the_methods_are_named(ex):
    array = ex.array(abs, [1])
    for name, call in [
        ("buffersize", lambda: ex.map(abs, [1], buffersize="9")),
        ("timeout", lambda: ex.map(abs, [1], timeout=[])),
        ("timeout", lambda: array.results([])),
        ("timeout", lambda: farcall.wait(array, [])),
        ("items", lambda: farcall.wait(3)),
        ("iterable 1", lambda: ex.map(abs, 3, buffersize=1)),
        ("callable", lambda: ex.array(3, [1])),
    ]:
        with pytest.raises(TypeError, match=name):
            call()


@pytest.mark.parametrize(
    ("span", "seconds"),
    [("90", 90), ("90s", 90), (" 1.5 Hours", 5400), ("1h 30m", 5400), ("1h30min", 5400), ("2-12:00:00", 216_000)],
)
def test_a_span_of_time_has_many_spellings(ex, span, seconds):
    for given in span, seconds, datetime.timedelta(seconds=seconds):
        assert f"timeout={float(seconds)}" in repr(ex.options(timeout=given))


@pytest.mark.parametrize("name", ["fresh", "reuse", "check_files", "return_exceptions"])
def test_text_is_no_flag(ex, name):
    with pytest.raises(TypeError, match=f"{name}='False' is text. Write {name}=True or {name}=False"):
        ex.options(**{name: "False"})


def test_a_few_bytes_of_memory_are_a_slip(ex):
    for ask in ex.options, farcall.Executor:
        with pytest.raises(farcall.ResourceError, match=r'memory=4 would be that many bytes.*"4 GB"'):
            ask(resources={"memory": 4})


@pytest.mark.parametrize("name", ["FARCALL_BACKEND", "FARCALL_MEMORY_BUDGET", "FARCALL_SCRATCH", "FARCALL_JOURNAL"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "/dev/null/nonsense")
    with pytest.raises(farcall.FarcallError, match=name):
        farcall.Executor()


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FARCALL_SCRATCH", "~")
    with farcall.Executor(workers=1, journal="~/run"):
        assert {"run", "farcall"} <= {name.partition("-")[0] for name in os.listdir(tmp_path)}


@pytest.mark.parametrize(
    ("of_executor", "given", "advice"),
    [
        (False, "retry", "Did you mean 'retries'|Did you mean 'retry_on'"),
        (False, "max_retries", "Did you mean 'retries'"),
        (False, "memory", 'Write resources={"memory": ...}'),
        (False, "num_gpus", 'Write resources={"GPU": ...}'),
        (False, "journal", r"write Executor\(journal=...\)"),
        (False, "zzz", "It takes resources, retries"),
        (True, "retries", r"write ex.options\(retries=...\)"),
        (True, "n_workers", "Did you mean 'workers'"),
    ],
)
def test_a_mistaken_keyword_gets_advice(ex, of_executor, given, advice):
    with pytest.raises(TypeError, match=f"'{given}'.*({advice})"):
        (farcall.Executor if of_executor else ex.options)(**{given: 2})


def test_the_advice_on_keywords_knows_them_all():
    def names(function):
        parameters = inspect.signature(function).parameters.values()
        return {each.name for each in parameters if each.kind is not each.VAR_KEYWORD} - {"self", "max_workers"}

    assert set(keywords._OF_TASKS) == names(farcall.Executor.options)
    assert set(keywords._OF_EXECUTOR) == names(farcall.Executor)


@pytest.mark.parametrize(("count", "unit"), [(3, "s"), (3000, "ms"), (3 * 10**9, "ns")])
def test_numpys_time_spans_keep_their_unit(ex, count, unit):
    numpy = pytest.importorskip("numpy")
    assert "timeout=3.0" in repr(ex.options(timeout=numpy.timedelta64(count, unit)))
