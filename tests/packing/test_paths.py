import pickle
import types
from pathlib import Path, PurePath

import farcall
from farcall.packing.parts import pack
from farcall.packing.paths import names_folder


def test_paths_are_noted_at_any_depth():
    values = (
        "text",
        PurePath("pure"),
        {Path("key"): [types.SimpleNamespace(a={Path("/deep")})]},
        farcall.share(Path("s")),
    )
    assert sorted(pack(values).paths) == ["/deep", "key", "s"]
    assert not pack(1).paths


def test_a_pickle_tells_which_folders_it_may_name():
    for data in pickle.dumps(["mnt", Path("/mnt/a/out")]), pickle.dumps("see /mnt/a/out"):
        assert names_folder(data, "/mnt/a")
        assert not names_folder(data, "/mnt/b")
