import threading

from farcall.blobs.digests import digest_of

SIZE = (17 << 20) + 3


def test_every_change_to_a_large_value_changes_its_digest():
    data = bytearray(SIZE)
    original = digest_of([data])
    digests = {original, digest_of([data, b"\0"])}
    places = [*range(0, SIZE, 1 << 20), *range((1 << 20) - 1, SIZE, 1 << 20), SIZE - 1]
    for place in places:
        data[place] = 1
        digests.add(digest_of([data]))
        data[place] = 0
    assert len(digests) == len(places) + 2
    assert digest_of([bytes(data)]) == original
    data.clear()  # Raises if a view of it was kept.


def test_a_process_that_may_start_no_thread_gets_the_same_digest(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    data = bytes(range(256)) * (SIZE // 256)
    expected = digest_of([data])
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert digest_of([data]) == expected
