import collections
import enum
import gc
import importlib
import json
import pickle
import threading
import weakref
from concurrent.futures import Future
from fractions import Fraction
from types import SimpleNamespace

import pytest

import farcall
from farcall.packing import context
from farcall.packing.inspection.imports import computes_an_import, imported_by, imports_by_computed_name
from farcall.packing.parts import LARGE_BUFFER, pack, unpack
from farcall.packing.plain_data import plain_data_packer


def stream(packed):
    return b"".join(packed.pieces)


def buried(obj, depth):
    for _ in range(depth):
        obj = [obj]
    return obj


@pytest.mark.parametrize("depth", [0, 20_000])
def test_futures_classes_and_large_buffers_are_left_out(depth):
    Colour, Row = enum.Enum("Colour", "RED"), collections.namedtuple("Row", "a")
    future, large = Future(), pickle.PickleBuffer(bytearray(LARGE_BUFFER))
    parts = (future, Row(future), Colour.RED, Fraction(1, 2), large)
    packed = pack(buried(parts, depth), leave_out=(Future,), leave_out_classes=True)
    assert (packed.externals, packed.buffers) == ([future, Row, Colour], [large])
    copy = unpack(stream(packed), [b"buffer"], ["result", Row, Colour])
    for _ in range(depth):
        [copy] = copy
    assert copy == ("result", Row("result"), Colour.RED, Fraction(1, 2), b"buffer")
    assert not pack(large, in_band=True).buffers


def test_modules_are_those_that_loading_or_running_needs():
    def task():
        import xml.dom.minidom
        from email import message_from_string, mime

        def inner():
            return importlib.import_module("wave"), importlib.import_module(".handlers", "logging")

        return json, xml, mime, message_from_string, inner

    modules = pack((task, Fraction(1), collections.abc.Set, gc.collect)).modules
    assert {
        "xml.dom.minidom",
        "email",
        "email.mime",
        "wave",
        "logging.handlers",
        "json",
        "fractions",
        "gc",
    } <= modules
    assert "email.message_from_string" not in modules
    assert imported_by(compile("from ..b import c", "", "exec"), "top.inner") == {"top.b"}
    assert pack(1).modules == set()


def test_an_error_starts_from_the_roots_and_spoils_nothing():
    db = SimpleNamespace(rows=(n for n in ()))
    with pytest.raises(farcall.PackError) as caught:
        pack((print, (bytes(100_000), db)), roots=lambda: [("print", print), ("argument db", db)])
    assert caught.value.path == "argument db → .rows"
    assert unpack(stream(pack("next"))) == "next"


def test_packing_keeps_no_reference_and_repeats_itself():
    class Model:
        guard = threading.Lock()

        def rate(self):
            return Model

    model = Model()
    assert stream(pack(model)) == stream(pack(model))
    gone = weakref.ref(model)
    del model
    assert gone() is None


def test_a_rule_may_pack_and_leave_notes():
    class Handle:
        def __reduce__(self):
            inner = stream(pack("inner"))
            context.mark_single_use()
            context.needs_library("libown.so")
            return unpack, (inner,)

    packed = pack(["before", Handle()])
    assert (unpack(stream(packed)), packed.single_use, packed.libraries) == (
        ["before", "inner"],
        True,
        {"libown.so"},
    )
    assert not pack("after").single_use


def test_a_number_check_names_the_number(monkeypatch):
    def refuse_seven(number):
        if number == 7:
            raise farcall.PackError("it is an address")

    context.number_checks.append(refuse_seven)
    try:
        for send in (pack, farcall.dumps):
            with pytest.raises(farcall.PackError, match=r"list\[7\]: it is an address"):
                send(list(range(30)))
    finally:
        context.number_checks.remove(refuse_seven)


@pytest.mark.parametrize(
    ("call", "is_computed"),
    [
        ("import_module('models')", False),
        ("import_module('.models', 'lab')", False),
        ("import_module(name)", True),
        ("import_module('model_' + name)", True),
        ("import_module(f'model_{name}')", True),
        ("import_module('.models', name)", True),
    ],
)
def test_a_name_that_only_starts_with_a_literal_is_computed(call, is_computed):
    code = compile(f"lambda name: {call}", "", "eval")
    assert computes_an_import(code) == imports_by_computed_name(code) == is_computed


@pytest.mark.parametrize(
    "other",
    [Fraction(1, 2), bytes(1 << 20), pickle.PickleBuffer(memoryview(b"abcd")[::2])],
    ids=["object", "large", "refused"],
)
def test_plain_data_is_packed_as_pack_does_until_something_else_comes(other):
    dumps, shared = plain_data_packer(1 << 20), ["text"]
    for value in {"a": shared, "b": shared}, list(map(str, range(1000))), (shared, {1.5}, b"x", None), shared:
        assert dumps(value) == stream(pack(value))
    assert dumps([shared, other]) is None and dumps(shared) is None
