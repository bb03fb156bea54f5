"""Journals keep payloads, which call these by name. Add to the list, but change nothing in it."""

import importlib
import inspect

import pytest

REBUILDERS = """
classes.fill_class(cls, state)
classes.make_class(token, metaclass, name, bases, namespace)
classes.make_enum(token, metaclass, name, bases, namespace, members, boundary)
own_rules.adopt_rules(rules, obj)
parts.external(position)
residents.PerWorker(token, recipe, received)
residents.load_shared(digest, data)
singletons.fill_singleton(obj, attributes)
singletons.singleton(token, make, args)
state.set_attributes(obj, attributes)
state.set_state(obj, state)
state.set_state_and_attributes(obj, parts)
rules.argparse.fill_with_suppress(obj, attributes)
rules.builtins.make_attribute_dict(cls)
rules.builtins.make_forwarder(cls, args)
rules.builtins.make_memoryview(content, format, shape, readonly)
rules.builtins.make_property(cls, accessors)
rules.exceptions.fill_exception(error, parts)
rules.exceptions.link_exception(error, parts)
rules.exceptions.make_exception(cls, args)
rules.exceptions.make_traceback(entries)
rules.files.open_buffered(raw, offset)
rules.files.open_closed(name, mode, buffering, encoding)
rules.files.open_content(content, offset, name)
rules.files.open_nothing(mode, buffering, encoding)
rules.files.open_decompressor(cls, compressed, offset)
rules.files.open_raw(path, expected, offset, name)
rules.files.open_text(buffer, encoding, errors, newline, position, mode)
rules.functools.fill_dispatcher(dispatcher, state)
rules.functools.make_cached(function, maxsize, typed)
rules.h5py.open_file(path, expected, swmr)
rules.handles.make_future(cancelled, error, result)
rules.subclasses.fill_container(obj, state)
rules.subclasses.make_hashable(cls, early)
rules.subclasses.make_immutable(cls, args)
rules.subclasses.make_value(cls, base, args)
rules.threads.fill_local(local, state)
rules.threads.fill_simple_queue(waiting, state)
rules.threads.make_condition(cls, lock)
rules.threads.make_local(cls, args, keywords)
rules.threads.make_lock()
rules.tools.make_csv_reader(lines, dialect, line_number)
rules.tools.make_csv_writer(write, dialect)
rules.values.find_match(pattern, text, start, end, how)
rules.values.make_struct(cls, format)
rules.weak.fill_container(container, state)
rules.weak.make_container(cls, base)
rules.weak.make_method_reference(function, owner, keep)
rules.weak.make_proxy(target, keep)
rules.weak.make_reference(cls, target, callback, keep)
"""


@pytest.mark.parametrize("call", REBUILDERS.strip().splitlines())
def test_a_rebuild_function_keeps_its_name_and_arguments(call):
    if "h5py" in call:
        pytest.importorskip("h5py")
    module, _, name = call.partition("(")[0].rpartition(".")
    function = getattr(importlib.import_module(f"farcall.packing.{module}"), name)
    assert f"{module}.{name}({', '.join(inspect.signature(function).parameters)})" == call
