"""Reads and writes those process-wide settings of libraries that change answers, such as the precision of `decimal`.

Each library is a row of `TABLE`, and none is imported for this. Only what differs from a library's defaults is sent.
Every use of these libraries' private names for their settings is in this file.
"""

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from ...packing.inspection.places import version_reader
from .owners import namespace_of

SettingValues = dict[str, Any]


class LibrarySettings(NamedTuple):
    """Says how to read and write the settings of one library. Each function takes the library's module."""

    read: Callable[[Any], SettingValues]
    defaults: Callable[[Any], Mapping[str, Any]]
    write: Callable[[Any, str, Any], object]
    # Gives a function that is quicker than `read`, and whose answer changes when the settings do.
    stamp: Callable[[Any], Callable[[], object]] | None = None
    # Whether to read them starts or disturbs something, so that it is done only for tasks that use the library.
    only_if_used: bool = False


_DECIMAL = {"prec": 28, "rounding": "ROUND_HALF_EVEN", "Emin": -999999, "Emax": 999999, "capitals": 1, "clamp": 0}


def _read_decimal(decimal: Any) -> SettingValues:
    context = decimal.getcontext()
    traps = sorted(signal.__name__ for signal, is_set in context.traps.items() if is_set)
    return {name: getattr(context, name) for name in _DECIMAL} | {"traps": traps}


def _write_decimal(decimal: Any, name: str, value: Any) -> None:
    context = decimal.getcontext()
    setattr(context, name, {signal: signal.__name__ in value for signal in context.traps} if name == "traps" else value)


def _stamp_decimal(decimal: Any) -> Callable[[], object]:
    first = decimal.getcontext().copy()

    def stamp() -> object:
        c = decimal.getcontext()
        return c.prec, c.rounding, c.Emin, c.Emax, c.capitals, c.clamp, c.traps == first.traps

    return stamp


_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_NUMPY_PRINTING = {"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75, "suppress": False}
_NUMPY_PRINTING_TEXT = {"floatmode": "maxprec", "nanstr": "nan", "infstr": "inf", "sign": "-", "legacy": False}
_NUMPY = {
    **_NUMPY_ERRORS,
    "call": None,
    **_NUMPY_PRINTING,
    **_NUMPY_PRINTING_TEXT,
    "formatter": None,
    "override_repr": None,
}


def _read_numpy(numpy: Any) -> SettingValues:
    values = {**numpy.geterr(), "call": numpy.geterrcall(), **numpy.get_printoptions()}
    return {name: values.get(name) for name in _NUMPY}


def _write_numpy(numpy: Any, name: str, value: Any) -> None:
    if name == "call":
        numpy.seterrcall(value)
    elif name in _NUMPY_ERRORS:
        numpy.seterr(**{name: value})
    else:  # Each call resets these two, unless it is given them.
        kept = {key: old for key, old in numpy.get_printoptions().items() if key in ("formatter", "override_repr")}
        numpy.set_printoptions(**kept | {name: value})


def _stamp_numpy(numpy: Any) -> Callable[[], object]:
    if not (printing := sys.modules.get("numpy._core.printoptions")):  # Before NumPy 2.1.
        return functools.partial(_read_numpy, numpy)
    errors, options = numpy._core.umath._extobj_contextvar.get, printing.format_options.get
    return lambda: (errors(), options())


_MPMATH = {"mp.prec": 53, "mp.rounding": "n", "mp.trap_complex": False, "mp.pretty": False, "iv.prec": 53}


def _read_mpmath(mpmath: Any) -> SettingValues:
    return {name: getattr(getattr(mpmath, name[:2]), name[3:], default) for name, default in _MPMATH.items()}


def _read_pandas(pandas: Any) -> SettingValues:
    config = pandas._config.config
    return {
        name: functools.reduce(dict.get, name.split("."), config._global_config) for name in config._registered_options
    }


def _stamp_pandas(pandas: Any) -> Callable[[], object]:
    groups = [pandas._config.config._global_config]
    for group in groups:
        groups += [value for value in group.values() if type(value) is dict]
    return version_reader(groups)


@functools.cache
def _xarray_defaults(xarray: Any) -> SettingValues:
    """It keeps no copy of them, so their module is run once more."""
    options = xarray.core.options
    namespace: dict[str, Any] = {"__name__": options.__name__}
    exec(options.__loader__.get_code(options.__name__), namespace)
    return dict(namespace["OPTIONS"])


# These belong to the machine and its screen.
_MATPLOTLIBS_OWN = ("backend", "interactive", "webagg.", "savefig.directory", "tk.", "macosx.", "toolbar")


def _read_matplotlib(matplotlib: Any) -> SettingValues:
    values = dict.items(matplotlib.rcParams)
    return {name: copy.copy(value) for name, value in values if not name.startswith(_MATPLOTLIBS_OWN)}


# Each with its default, the function that reads it, and the one that sets it.
_TORCH = {
    "default_dtype": ("torch.float32", "get_default_dtype", "set_default_dtype"),
    "grad_enabled": (True, "is_grad_enabled", "set_grad_enabled"),
    "deterministic_algorithms": (0, "get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    "float32_matmul_precision": ("highest", "get_float32_matmul_precision", "set_float32_matmul_precision"),
    "anomaly_enabled": (False, "is_anomaly_enabled", "set_anomaly_enabled"),
}
_CUDNN = {"enabled": True, "deterministic": False, "benchmark": False, "allow_tf32": True}
_AUTOCAST = ("cpu", "cuda", "xpu", "mps")


def _read_torch(torch: Any) -> SettingValues:
    readers = {name: getattr(torch, reader) for name, (_, reader, _) in _TORCH.items()}
    readers |= {f"cudnn.{name}": functools.partial(getattr, torch.backends.cudnn, name) for name in _CUDNN}
    values = {}
    for name, read in readers.items():
        try:
            values[name] = read()
        except RuntimeError:  # It will not sum up precisions that were set for each operation.
            continue
    return values | {"default_dtype": str(values["default_dtype"]), "autocast": _read_autocast(torch)}


def _read_autocast(torch: Any) -> dict[str, str]:
    """The type to which each kind of device casts, where one does."""
    if not torch._C._is_any_autocast_enabled() or not hasattr(torch, "get_autocast_dtype"):  # New in torch 2.4.
        return {}
    devices = filter(torch.amp.is_autocast_available, _AUTOCAST)
    return {device: str(torch.get_autocast_dtype(device)) for device in devices if torch.is_autocast_enabled(device)}


def _write_autocast(torch: Any, casts: dict[str, str]) -> None:
    for device in {*_read_autocast(torch), *casts}:
        torch.set_autocast_enabled(device, device in casts)
        default = "bfloat16" if device == "cpu" else "float16"
        torch.set_autocast_dtype(device, getattr(torch, casts.get(device, default).removeprefix("torch.")))
    # Only the end of a `with` block empties that cache, so it would keep the weights of every task.
    torch.set_autocast_cache_enabled(not casts)


def _torch_defaults(torch: Any) -> SettingValues:
    cudnn = {f"cudnn.{name}": value for name, value in _CUDNN.items()}
    return {name: row[0] for name, row in _TORCH.items()} | cudnn | {"autocast": {}}


def _write_torch(torch: Any, name: str, value: Any) -> None:
    if name == "default_dtype":
        value = getattr(torch, value.removeprefix("torch."))
    if name in _TORCH:
        getattr(torch, _TORCH[name][2])(value)
    elif name == "autocast":
        _write_autocast(torch, value)
    else:
        setattr(torch.backends.cudnn, name.removeprefix("cudnn."), value)


_JAX = {
    "jax_enable_x64": False,
    "jax_default_matmul_precision": None,
    "jax_numpy_rank_promotion": "allow",
    "jax_numpy_dtype_promotion": "standard",
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_debug_nans": False,
    "jax_debug_infs": False,
    "jax_disable_jit": False,
}


def _read_jax(jax: Any) -> SettingValues:
    values = {name: getattr(jax.config, name) for name in _JAX}
    return {name: getattr(value, "value", value) for name, value in values.items()}  # Some are members of an enum.


_LOCALE = dict.fromkeys(["LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"], "C")


def _duckdb() -> Any:
    from . import duckdb_settings  # Slow to import.

    return duckdb_settings


TABLE = {
    "decimal": LibrarySettings(
        read=_read_decimal,
        defaults=lambda _: _DECIMAL | {"traps": ["DivisionByZero", "InvalidOperation", "Overflow"]},
        write=_write_decimal,
        stamp=_stamp_decimal,
    ),
    "locale": LibrarySettings(
        read=lambda locale: {name: locale.setlocale(getattr(locale, name)) for name in _LOCALE},
        defaults=lambda _: _LOCALE,
        write=lambda locale, name, value: locale.setlocale(getattr(locale, name), value),
        stamp=lambda locale: functools.partial(locale._setlocale, locale.LC_ALL),
    ),
    "numpy": LibrarySettings(read=_read_numpy, defaults=lambda _: _NUMPY, write=_write_numpy, stamp=_stamp_numpy),
    "mpmath": LibrarySettings(
        read=_read_mpmath,
        defaults=lambda _: _MPMATH,
        write=lambda mpmath, name, value: setattr(getattr(mpmath, name[:2]), name[3:], value),
    ),
    "pandas": LibrarySettings(
        read=_read_pandas,
        defaults=lambda pandas: {name: each.defval for name, each in pandas._config.config._registered_options.items()},
        write=lambda pandas, name, value: pandas.set_option(name, value),
        stamp=_stamp_pandas,
    ),
    "xarray": LibrarySettings(
        read=lambda xarray: dict(xarray.core.options.OPTIONS),
        defaults=_xarray_defaults,
        write=lambda xarray, name, value: xarray.set_options(**{name: value}),
        stamp=lambda xarray: version_reader([xarray.core.options.OPTIONS]),
    ),
    "sklearn": LibrarySettings(
        read=lambda sklearn: sklearn.get_config(),
        defaults=lambda sklearn: sklearn._config._global_config,
        write=lambda sklearn, name, value: sklearn.set_config(**{name: value}),
        stamp=lambda sklearn: sklearn.get_config,
    ),
    "torch": LibrarySettings(read=_read_torch, defaults=_torch_defaults, write=_write_torch),
    "jax": LibrarySettings(
        read=_read_jax, defaults=lambda _: _JAX, write=lambda jax, name, value: jax.config.update(name, value)
    ),
    "matplotlib": LibrarySettings(
        read=_read_matplotlib,
        defaults=lambda matplotlib: dict(dict.items(matplotlib.rcParamsDefault)),
        write=lambda matplotlib, name, value: matplotlib.rcParams.update({name: value}),
        stamp=lambda matplotlib: version_reader([matplotlib.rcParams]),
    ),
    "duckdb": LibrarySettings(
        read=lambda duckdb: _duckdb().read(duckdb),
        defaults=lambda duckdb: _duckdb().defaults(duckdb),
        write=lambda duckdb, name, value: _duckdb().write(duckdb, name, value),
        stamp=lambda duckdb: _duckdb().stamp(duckdb),
        only_if_used=True,
    ),
}

# The libraries that have had other settings than their defaults in this process. A module may have set those on its
# import, and will again on a worker, so a return to the defaults must be sent too.
ever_changed: set[str] = set()


def loaded(used: Container[str] = ()) -> list[str]:
    """Return the libraries of the table whose import has ended, and whose settings count if tasks have `used` these."""
    names = [name for name, library in TABLE.items() if name in used or not library.only_if_used]
    return [name for name in names if _is_ready(namespace_of(sys.modules.get(name)))]


def _is_ready(namespace: dict[str, Any]) -> bool:
    # A module that loads lazily has nothing but Python's own names until it is woken.
    is_awake = any(not name.startswith("__") for name in list(namespace))
    return is_awake and not getattr(namespace.get("__spec__"), "_initializing", False)


def changed(name: str) -> SettingValues:
    """The settings of a loaded library that differ from its defaults, as this thread has them."""
    library, module = TABLE[name], sys.modules[name]
    defaults = library.defaults(module)
    values = {key: value for key, value in library.read(module).items() if key in defaults and value != defaults[key]}
    if values:
        ever_changed.add(name)
    return values


def stamp(name: str) -> Callable[[], object]:
    """A quick function whose answer changes when the settings of a loaded library do."""
    library, module = TABLE[name], sys.modules[name]
    return library.stamp(module) if library.stamp else functools.partial(library.read, module)


def put(name: str, wanted: SettingValues) -> SettingValues:
    """Give a loaded library these settings, and its defaults for the rest. Returns what `changed` gave before."""
    library, module, before = TABLE[name], sys.modules[name], changed(name)
    defaults = library.defaults(module)
    with warnings.catch_warnings(action="ignore"):  # The script has had any warning about a setting.
        for key, value in ({key: defaults[key] for key in before} | wanted).items():
            library.write(module, key, value)
    return before
