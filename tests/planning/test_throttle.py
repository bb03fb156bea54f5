"""Rates as users write them, and the tokens of one against starts that come late."""

import heapq
from random import Random

import pytest

from farcall.planning.throttle import Tokens
from farcall.work.limits import Rate, parse_rate


@pytest.mark.parametrize(
    ("text", "rate", "shown"),
    [
        ("300/s", (300, 1), "300/s"),
        (" 50 / Min ", (50, 60), "50/min"),
        ("1_000 per hour", (1000, 3600), "1000/h"),
        ("20/10s", (20, 10), "20/10s"),
        ("0.5/sec", (1, 2), "0.5/s"),
        ("2.5/s", (2, 0.8), "2.5/s"),
    ],
)
def test_a_rate_is_read_as_people_write_it(text, rate, shown):
    parsed = parse_rate(text)
    assert ((parsed.starts, parsed.period), str(parsed)) == (rate, shown)


@pytest.mark.parametrize("given", [300, True, "300", "300/", "300/5", "/s", "0/s", "-1/s", "5/0s", "1,000/h", "3/moon"])
def test_a_rate_that_makes_no_sense_shows_the_right_form(given):
    with pytest.raises((TypeError, ValueError), match='Write it like "300/s"'):
        parse_rate(given)


@pytest.mark.parametrize("given", [["10/s", "100/min"], "10/s, 100/min"])
def test_two_rates_at_once_are_told_how_to_be_written(given):
    with pytest.raises((TypeError, ValueError), match="For two limits"):
        parse_rate(given)


def starts_under(rate, delay, random):
    """The times of 200 starts. Each comes `delay()` after its token was taken, and is heard of later still."""
    tokens, now, starts, news = Tokens(rate), 0.0, [], []
    while len(starts) < 200:
        while news and news[0][0] <= now:
            tokens.used(*heapq.heappop(news)[1:])
        if most := tokens.available(now):
            count, start = random.randint(1, most), now + delay()
            tokens.take(count, now)
            starts += [start] * count
            heapq.heappush(news, (start + random.random() * rate.period / 2, count, start))
        else:
            now = min(tokens.next_due, news[0][0]) if news else tokens.next_due
    return sorted(starts)


@pytest.mark.parametrize("rate", [Rate(1, 1), Rate(7, 60), Rate(100, 1)])
def test_no_period_has_too_many_starts_however_late_they_come(rate):
    for seed in range(10):
        random = Random(seed)
        starts = starts_under(rate, lambda: random.choice([0, 0, 0.1, 3]) * random.random() * rate.period, random)  # noqa: B023
        gaps = [later - earlier for earlier, later in zip(starts, starts[rate.starts :], strict=False)]
        assert min(gaps) > rate.period - 1e-6, seed


def test_starts_that_come_at_once_are_even_and_use_all_of_the_rate():
    starts = starts_under(Rate(10, 60), lambda: 0, Random(0))
    assert starts == pytest.approx([6 * number for number in range(200)], abs=0.1)
