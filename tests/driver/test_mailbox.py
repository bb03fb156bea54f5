"""Calls that share an event reach the driver in the order in which they were posted, and none is lost."""

import time

import pytest

from farcall.driver.mailbox import Mailbox
from farcall.system.threads import Threads


@pytest.fixture
def mailbox():
    made = Mailbox(Threads, time.monotonic)
    yield made
    made.end_threads()


def handle_all(mailbox):
    return len([handler(*arguments) for handler, arguments in mailbox.take(0)])


def test_a_series_passes_no_other_event(mailbox):
    seen, others = [], []
    series, post, offer = mailbox.offer_in_series, mailbox.post, mailbox.offer
    for number, way in enumerate([series, series, post, series, offer, series, series]):
        way(seen.append, number)
    series(others.append, "other")
    assert handle_all(mailbox) == 6
    series(others.append, "late")
    assert handle_all(mailbox) == 1
    assert (seen, others) == (list(range(7)), ["other", "late"])


def test_the_rest_of_a_series_outlasts_an_error(mailbox):
    seen = []

    def invert(number):
        seen.append(1 / number)

    for number in 1, 0, 2:
        mailbox.offer_in_series(invert, number)
    with pytest.raises(ZeroDivisionError):
        handle_all(mailbox)
    handle_all(mailbox)
    assert seen == [1, 0.5]
