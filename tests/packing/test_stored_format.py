"""Journals keep payloads, which call these by name. Add to the list, but change nothing in it."""

import importlib
import inspect
import sys
from pathlib import Path

import pytest

from support.processes import run_script

REBUILDERS = """
classes.fill_class(cls, state)
classes.make_class(token, metaclass, name, bases, namespace)
classes.make_enum(token, metaclass, name, bases, namespace, members, boundary)
install.after_hooks(value)
native.code.Place(address, keeper)
native.code.at_cfunc(cfunc)
native.code.at_cython_export(module, key, signature)
native.code.at_offset(library, offset)
native.code.at_symbol(library, symbol)
native.code.cython_capsule(module, key, signature)
native.libraries.Library(path, digest, is_global)
native.memory.inside(owner, offset, writable)
native.naming.find(module, qualname)
native.standins.same(value)
own_rules.adopt_rules(rules, obj)
parts.external(position)
parts.unpack(data, buffers, externals)
pickler.loads(data)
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
rules.cffi.data.array_at(ctype, place, length)
rules.cffi.data.at_wrapper(wrapper)
rules.cffi.data.callback(ctype, function, error, on_error)
rules.cffi.data.fill(cdata, state)
rules.cffi.data.from_buffer(ctype, owner)
rules.cffi.data.handle_of(obj)
rules.cffi.data.new_data(ctype, size)
rules.cffi.data.new_record(ctype, size)
rules.cffi.data.number(ctype, content)
rules.cffi.data.pointer_to(ctype, place)
rules.cffi.data.record_at(ctype, place)
rules.cffi.declarations.declared_type(ffi, name, size)
rules.cffi.declarations.lay_out(ctype, layout)
rules.cffi.declarations.new_enum(token, name, members, base)
rules.cffi.declarations.new_record_type(token, kind, name)
rules.cffi.declarations.rebuild_ffi(token, cls, steps, packing)
rules.cffi.libraries.open_library(ffi, described)
rules.cffi.libraries.reopen_library(token, ffi, described, used)
rules.ctypes.data.fill_data(obj, state)
rules.ctypes.data.new_data(cls, class_size, size)
rules.ctypes.data.reference_to(target, offset)
rules.ctypes.data.simple_pointer(cls, place)
rules.ctypes.data.view_of(cls, place)
rules.ctypes.functions.new_function(cls, parameter_flags)
rules.ctypes.functions.point_function(function, state)
rules.ctypes.libraries.reopen_library(cls, described)
rules.ctypes.libraries.set_attributes(library, state)
rules.ctypes.targets.at_callback(function, result, arguments, flags)
rules.ctypes.targets.at_object(obj)
rules.ctypes.targets.at_text(text)
rules.ctypes.types.Definition(token, metaclass, name, bases, settings, described, size)
rules.ctypes.types.furnish(_, state)
rules.ctypes.types.rebuild_class(description, table)
rules.energyplus.rebuild_api(cls, version, plugin, declared)
rules.energyplus_states.rebuild_state(version)
rules.exceptions.fill_exception(error, parts)
rules.exceptions.link_exception(error, parts)
rules.exceptions.make_exception(cls, args)
rules.exceptions.make_traceback(entries)
rules.files.open_buffered(raw, offset)
rules.files.open_closed(name, mode, buffering, encoding)
rules.files.open_content(content, offset, name)
rules.files.open_decompressor(cls, compressed, offset)
rules.files.open_nothing(mode, buffering, encoding)
rules.files.open_raw(path, expected, offset, name)
rules.files.open_text(buffer, encoding, errors, newline, position, mode)
rules.functools.fill_dispatcher(dispatcher, state)
rules.functools.make_cached(function, maxsize, typed)
rules.h5py.open_file(path, expected, swmr)
rules.handles.make_future(cancelled, error, result)
rules.lightgbm.rebuild_dataset(cls, binary, params, fields, token)
rules.numba.containers.fill_container(container, state)
rules.numba.containers.new_container(cls, kind)
rules.numba.functions.fill_cfunc(cfunc, state)
rules.numba.functions.fill_dispatcher(dispatcher, state)
rules.numba.functions.new_cfunc(token, shell, signature, variables, options, pipeline)
rules.numba.functions.new_dispatcher(token, cls, shell, variables, options, pipeline)
rules.numba.functions.rebuild_stencil(token, shell, filling, frozen, mode, options)
rules.numba.jitclasses.fill_class(cls, state)
rules.numba.jitclasses.new_class(token, name, names, fields, methods)
rules.numba.jitclasses.new_instance(kind)
rules.numba.jitclasses.set_fields(instance, fields)
rules.numba.shells.new_shell(code, module, names, defaults, keywords)
rules.numba.typings.define_deferred(deferred, kind)
rules.numba.typings.external_function(symbol, signature, place)
rules.numba.typings.new_deferred(token)
rules.numba.ufuncs.fill_ufunc(ufunc, state)
rules.numba.ufuncs.new_guvectorized(token, shell, settings)
rules.numba.ufuncs.new_vectorized(token, shell, identity, options)
rules.numba.ufuncs.rebuild_parallel(token, cls, shell, settings, filling, steps)
rules.scipy.rebuild_callable(cls, function, user_data, signature)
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
rules.xgboost.rebuild_matrix(cls, binary, token)
rules.xgboost.rebuild_quantile_matrix(cls, bins, fields, feature_names, nthread, token, ref_token)
"""


@pytest.mark.parametrize("call", REBUILDERS.strip().splitlines())
def test_a_rebuild_function_keeps_its_name_and_arguments(call):
    for library in {"cffi", "h5py", "lightgbm", "numba", "scipy", "xgboost"} & set(call.split(".")):
        pytest.importorskip(library)
    module, _, name = call.partition("(")[0].rpartition(".")
    function = getattr(importlib.import_module(f"farcall.packing.{module}"), name)
    assert f"{module}.{name}({', '.join(inspect.signature(function).parameters)})" == call


def test_payloads_that_a_release_stored_still_work(tmp_path):
    for library in "cffi", "numba", "scipy":
        pytest.importorskip(library)
    stored = Path(__file__).with_name("payloads") / "python{}.{}.zip".format(*sys.version_info)
    if not stored.exists():
        pytest.skip("no payloads are kept for this version of Python")
    source = """
        import pickle, sys, zipfile
        with zipfile.ZipFile(sys.argv[1]) as stored:
            for name in stored.namelist():
                print(pickle.loads(stored.read(name))())
    """
    assert run_script(tmp_path, source, stored).stdout.splitlines() == [
        "((1, <Colour.RED: 1>), True, [1], [])",
        "(False, 1, 2, 2, (1, 3), -1, {3}, 4)",
        "('3 is odd', KeyError('k'), 'exceptions')",
        "(2, 1)",
        r"(b'\x00\x00\x00\x02', 'm')",
        "(1.0, 6, b'n', 1.5)",
        "(1.0, 8)",
        "(2.0, 2.0, -1, 7, [1, 2])",
    ]
