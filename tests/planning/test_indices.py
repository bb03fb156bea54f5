from random import Random

import pytest

import farcall
from farcall.work.intervals import IndexSet, IntervalMap

from support.graphs import members, random_expression


def test_index_sets_and_run_maps_behave_like_sets_and_dicts():
    random = Random(1)
    for _ in range(200):
        runs, plain, run_map, plain_map = IndexSet(), set(), IntervalMap(), {}
        for step in range(25):
            start = random.randrange(40)
            stop = start + random.randrange(10)
            rows = set(range(start, stop))
            assert (runs.covers(start, stop), runs.meets(start, stop)) == (rows <= plain, bool(rows & plain))
            assert members(runs.within(start, stop)) == rows & plain
            if random.random() < 0.6 and rows:
                runs.add(start, stop), run_map.put(start, stop, step)
                plain |= rows
                plain_map.update(dict.fromkeys(rows, step))
            else:
                gone = set(sorted(rows & plain)[:3])
                assert members(runs.take(3, start, stop, 9)) == gone
                plain -= gone
                run_map.remove(start, stop)
                plain_map = {row: value for row, value in plain_map.items() if row not in rows}
            assert (members(runs), runs.size) == (plain, len(plain))
            assert runs.interval_count == sum(row - 1 not in plain for row in plain)
            assert {row: entry[2] for row in range(50) if (entry := run_map.at(row))} == plain_map


def test_expressions_agree_with_plain_arithmetic():
    random = Random(2)
    for _ in range(3000):
        size = random.choice([1, 5, 30, 400])
        expression, values = random_expression(random, size)
        start = random.randrange(size)
        stop = random.randint(start + 1, size)
        low = random.choice(values) - random.randrange(3)
        high = low + random.randint(1, 30)
        assert list(expression.values(start, stop)) == values[start:stop], expression
        least, most = expression.bounds(start, stop)
        assert least <= min(values[start:stop]) and max(values[start:stop]) <= most, expression
        assert expression.bounds(start, start + 1) == (values[start], values[start]), expression
        inside = {i for i, value in enumerate(values) if low <= value < high}
        assert inside <= members(expression.preimage(low, high)), expression
        assert expression.first_outside(low, high) == min(set(range(size)) - inside, default=None), expression


def test_huge_indices_are_solved_on_ranges():
    n = 10**12
    i = farcall.index(n)
    assert (3 * i + 1).preimage(10, 20) == [(3, 7)]
    assert (i * i).preimage(100, 145) == [(10, 13)]
    assert ((i + 1) % n).first_outside(0, n) is None
    assert members(((i + 1) % n).preimage(0, 2)) == {0, n - 1}
    assert (i // 2 + 5).first_outside(0, n // 2) == n - 10


@pytest.mark.parametrize("misuse", [bool, int, lambda i: i == 0, lambda i: i < 3, lambda i: [1, 2][i], lambda i: i / 2])
def test_a_symbolic_index_never_passes_for_a_number(misuse):
    with pytest.raises(TypeError):
        misuse(farcall.index(2))


def test_bad_expressions_are_refused_at_once():
    i = farcall.index(10)
    with pytest.raises(ZeroDivisionError, match="i = 4"):
        7 // (i - 4)
    with pytest.raises(ValueError, match="10 and 3"):
        i + farcall.index(3)
    with pytest.raises(ValueError, match="-1"):
        farcall.index(-1)
