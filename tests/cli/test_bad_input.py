"""Whatever a command is given, it answers with a plain message that cannot disturb a terminal."""

import re

import pytest

from farcall.cli import main
from farcall.work.tally import Tally

from support.journals import write_journal

ESCAPES = "a\x1b[2J\x1b]0;title\x07\x9b2J\rb"
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@pytest.fixture
def answer(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARCALL_JOURNAL", "")
    write_journal(tmp_path / "job.farcall", [Tally(0, "fit", total=1, done=1), Tally(1, ESCAPES, total=1, done=1)])

    def answer(*words):
        try:
            status = main(words)
        except SystemExit as exit:
            status = exit.code
        said = "".join(capsys.readouterr())
        assert not CONTROLS.search(said), ascii(said)
        return status, said

    return answer


@pytest.mark.parametrize("word", [f"no {ESCAPES}", f"fit[{10**30}]", "fit\udcff"], ids=["escapes", "huge", "no text"])
@pytest.mark.parametrize(
    "words",
    [
        "{}",
        "run {}",
        "run --detach {}",
        "status {}",
        "status job.farcall {}",
        "report job.farcall -o missing/{}",
        "fetch {}",
        "prune {}",
        "doctor --timeout {}",
        *[f"{command} job.farcall {{}}" for command in ("logs", "stack", "cancel", "debug", "forget", "keep")],
    ],
)
def test_a_bad_word_gets_a_message(words, word, answer):
    status, said = answer(*(part.format(word) for part in words.split()))
    assert status == 2 and "farcall" in said and "Error" not in said


def test_names_are_harmless_in_good_news_too(answer):
    assert answer("keep", "job.farcall", ESCAPES)[0] == answer("report", "job.farcall", "-o", "a\x1b[2J")[0] == 0


@pytest.mark.parametrize(("url", "cause"), [("slurm://?time=abc", "abc"), ("slurm://?colour=red", "colour")])
def test_a_bad_option_in_a_url_is_named(url, cause, answer):
    status, said = answer("doctor", url)
    assert status and cause in said
