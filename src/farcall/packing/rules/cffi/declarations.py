"""Sends `FFI` objects, which replay their `cdef` calls or are imported, and the C types that they declare."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

import _cffi_backend as backend

from ....errors import PackError, UnpackError
from ...native import naming, tokens
from ...native.standins import BUILD_IT_THERE, CallOnArrival, this_worker

# Held for good, so that a type packs the same way each time.
_declarers: dict[Any, Any] = {}


def reduce_ffi(ffi: Any) -> Any:
    steps = list(_steps(ffi))
    packing = {path: record.packed for path, record in _records(ffi) if record.packed}
    return rebuild_ffi, (tokens.token_of(ffi), type(ffi), steps, packing)


def _steps(ffi: Any) -> Iterator[Any]:
    """Each `cdef` source or included FFI. The sources of an included one are listed between brackets."""
    included, depth = iter(ffi._included_ffis), 0
    for source in ffi._cdefsources:
        if depth == 0:
            yield next(included) if source == "[" else source
        depth += (source == "[") - (source == "]")


def _records(ffi: Any) -> Iterator[tuple[str, Any]]:
    """Each declared structure and union. Only they remember a `cdef(packed=True)`."""
    seen = set()
    pending = sorted(((key, model) for key, (model, _) in ffi._parser._declarations.items()), reverse=True)
    while pending:
        path, model = pending.pop(0)
        if id(model) in seen:
            continue
        seen.add(id(model))
        if hasattr(model, "fldtypes"):
            yield path, model
            pending += ((f"{path}.{k}", field) for k, field in enumerate(model.fldtypes or ()))
        pending += ((f"{path}*", getattr(model, link)) for link in ("totype", "item") if hasattr(model, link))


def rebuild_ffi(token: str, cls: Any, steps: list[Any], packing: dict[str, int]) -> Any:
    ffi = tokens.once(token, lambda: _blank_ffi(cls))
    with tokens.lock():
        for step in steps[len(list(_steps(ffi))) :]:
            if isinstance(step, str):
                ffi.cdef(step, override=True)
            else:
                ffi.include(step)
        if packing:
            for path, record in _records(ffi):
                record.packed = packing.get(path, record.packed)
    return ffi


def _blank_ffi(cls: Any) -> Any:
    ffi = object.__new__(cls)
    naming.find("cffi", "FFI").__init__(ffi)
    return ffi


def reduce_compiled_ffi(ffi: Any) -> Any:
    for module, namespace in naming.namespaces():
        if namespace.get("ffi") is ffi and _is_generated(namespace):
            return naming.by_name(namespace.get("__name__", module), "ffi")
    if not any(ffi.list_types()):
        return backend.FFI, ()
    raise PackError("this FFI belongs to no imported cffi module", BUILD_IT_THERE)


def _is_generated(namespace: dict[str, Any]) -> bool:
    """Return whether this is the module that cffi generated, and not another that has imported its `ffi`."""
    library = namespace.get("lib")
    if type(library) is backend.Lib and library_name(library) == namespace.get("__name__"):
        return True
    return {name for name in namespace if not name.startswith(("__", "_ffi"))} == {"_cffi_backend", "ffi"}


def library_name(library: Any) -> str:
    return repr(library).partition("'")[2].rpartition("'")[0]


def reduce_type(ctype: Any) -> Any:
    match ctype.kind:
        case "void":
            return backend.new_void_type, ()
        case "primitive":
            return backend.new_primitive_type, (ctype.cname,)
        case "pointer":
            return backend.new_pointer_type, (ctype.item,)
        case "array":
            return backend.new_array_type, (CallOnArrival(backend.new_pointer_type, ctype.item), ctype.length)
        case "function":
            return backend.new_function_type, (ctype.args, ctype.result, ctype.ellipsis, ctype.abi)
    if ctype not in _declarers:
        _declarers[ctype] = next(_declarers_of(ctype), None)
    if _declarers[ctype] is not None:
        return declared_type, (_declarers[ctype], ctype.cname, _size(ctype))
    # The type has no name, or has outlived its FFI.
    token = tokens.token_of(ctype)
    if ctype.kind == "enum":
        signed = int(backend.cast(ctype, -1)) < 0
        return new_enum, (
            token,
            ctype.cname,
            ctype.relements,
            f"{'' if signed else 'u'}int{8 * backend.sizeof(ctype)}_t",
        )
    fields = [(name, field.type, field.bitsize, field.offset) for name, field in ctype.fields or ()]
    if any(bits >= 0 for _, _, bits, _ in fields):
        raise PackError(
            f"no living FFI object can name the C type `{ctype.cname}`",
            "Keep the FFI that declared it in a variable, and give the type a name with typedef.",
        )
    layout = (fields, None, _size(ctype), backend.alignof(ctype)) if fields else None
    return new_record_type, (token, ctype.kind, ctype.cname), layout, None, None, lay_out


def new_enum(token: str, name: str, members: dict[str, int], base: str) -> Any:
    parts = name, tuple(members), tuple(members.values()), backend.new_primitive_type(base)
    return tokens.once(token, lambda: backend.new_enum_type(*parts))


def new_record_type(token: str, kind: str, name: str) -> Any:
    ctype = tokens.once(token, lambda: getattr(backend, f"new_{kind}_type")(name))
    _declarers.setdefault(ctype, None)
    return ctype


def lay_out(ctype: Any, layout: tuple[Any, ...]) -> None:
    with tokens.lock():
        if ctype.fields is None:
            backend.complete_struct_or_union(ctype, *layout)


def _size(ctype: Any) -> int | None:
    try:
        return int(backend.sizeof(ctype))
    except ValueError:
        return None


def _declarers_of(ctype: Any) -> Iterator[Any]:
    if "$" in ctype.cname:
        return
    for _, namespace in naming.namespaces():
        ffi: Any = namespace.get("ffi")
        if type(ffi) is backend.FFI:
            with contextlib.suppress(ffi.error):
                if ffi.typeof(ctype.cname) is ctype:
                    yield ffi
    if api := sys.modules.get("cffi.api"):
        for ffi in gc.get_objects():
            # Asking an FFI for a structure that it does not know would declare it.
            if issubclass(type(ffi), api.FFI) and ctype in ffi._cached_btypes.values():
                yield ffi


def declared_type(ffi: Any, name: str, size: int | None) -> Any:
    ctype = ffi.typeof(name)
    if size is not None and _size(ctype) != size:
        raise UnpackError(f"`{name}` has {_size(ctype)} bytes on {this_worker()}, and {size} at the sender")
    return ctype
