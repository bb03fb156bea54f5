import dataclasses
import functools
import pickle
from pathlib import Path, PurePath

import farcall
from farcall.packing.parts import pack
from farcall.packing.paths import may_hold_paths, names_folder, paths_in


@dataclasses.dataclass
class Case:
    deck: object


def test_paths_are_found_at_any_depth():
    ring = [Path("ring")]
    ring.append(ring)
    values = (1, "text", PurePath("pure"), Path("a"), {Path("key"): [Case({Path("/deep")})]}, ring)
    assert sorted(paths_in(values)) == sorted(pack(values).paths) == ["/deep", "a", "key", "ring"]
    assert paths_in([functools.partial(max, Path("bound")), (x for x in "a")]) == ["bound"]
    assert not pack(1).paths


def test_code_and_residents_are_entered_only_if_asked():
    held = Path("closure")
    values = [Case(lambda: held), farcall.share([Path("shared")]), farcall.per_worker(open, Path("opened"))]
    assert paths_in(values) == []
    assert sorted(paths_in(values, in_code=True)) == ["closure", "opened", "shared"]


def test_a_pickle_tells_which_folders_it_may_name():
    as_path, as_text = pickle.dumps(["mnt", Path("/mnt/a/out")]), pickle.dumps("see /mnt/a/out")
    assert (may_hold_paths(as_path), may_hold_paths(as_text)) == (True, False)
    for data in as_path, as_text:
        assert names_folder(data, "/mnt/a")
        assert not names_folder(data, "/mnt/b")
