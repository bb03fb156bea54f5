"""Finds the rule for a type: the user's own first, and then the rule file of the library that defines it.

A rule file is imported only when an object of its library is met, so farcall depends on none of those libraries. The
answers are cached by type.
"""

import copyreg
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..system.validation import wrong_type
from .cloudpickle_internals import REDUCERS
from .state import has_default

T = TypeVar("T")

# Returns what `__reduce__` would, or NotImplemented to leave the object to cloudpickle. PackError refuses it.
Rule = Callable[[Any], Any]

# Top-level module of a class or of one of its bases -> the file in rules/, which defines `rule_for(cls)`.
# A file whose rules are not all wanted under `install()` also defines `installed_rule_for(cls)`.
RULE_FILES = {
    "_cffi_backend": "cffi",
    "_ctypes": "ctypes",
    "cffi": "cffi",
    "ctypes": "ctypes",
    "lightgbm": "lightgbm",
    "numba": "numba",
    "pyenergyplus": "energyplus",
    "scipy": "scipy",
    "xgboost": "xgboost",
}

_FILES_FOR_EVERYDAY_OBJECTS = {
    "annotationlib": "annotationlib",
    "argparse": "argparse",
    "credentials": "azure boto3 botocore Crypto Cryptodome cryptography google nacl netrc os paramiko rsa",
    "files": "_io io",
    "functools": "functools",
    "h5py": "h5py",
    "handles": "_asyncio _socket _ssl concurrent IPython mmap selectors socket sqlalchemy sqlite3 subprocess",
    "mpmath": "mpmath",
    "multiprocessing": "multiprocessing",
    "numpy": "numpy",
    "optuna": "optuna",
    "pint": "pint",
    "pyarrow": "pyarrow",
    "threads": "_queue _thread asyncio queue threading",
    "tools": "_csv _json contextlib logging random",
    "toolz": "cytoolz toolz",
    "values": "_struct enum re",
    "weak": "_weakrefset weakref",
    "wrapt": "_wrappers wrapt",
}
RULE_FILES |= {module: name for name, modules in _FILES_FOR_EVERYDAY_OBJECTS.items() for module in modules.split()}

_FILES_BY_TYPE_NAME = {
    "_ctypes.CArgObject": "ctypes",
    "builtins.BoundFunctionWrapper": "wrapt",
    "builtins.CArgObject": "ctypes",
    "builtins.FunctionWrapper": "wrapt",
    "builtins.fortran": "f2py",
    "numpy.ufunc": "numpy",
    "pydantic._internal._validate_call.ValidateCallWrapper": "pydantic",
    "farcall.packing.randomness.numpy.MT19937": "numpy",
    "torch.Generator": "torch",
    "torch._C.Generator": "torch",
}

# These libraries make classes as they run, and their files also define `reduce_made_class(cls)`.
_MAKERS_OF_CLASSES = ("mpmath", "pint")

_MOST_CACHED_TYPES = 4096

user_rules: dict[type, Rule] = {}
_rules_by_name: dict[tuple[str, str], Callable[[type], Rule | None]] = {}
_caches: list[dict[type, Any]] = []
_reducer_count = 0

# Each is called with the class that `register` was given.
on_register: list[Callable[[type], None]] = []


def new_cache() -> dict[type, Any]:
    """A dict for answers by type, which is emptied whenever they may have changed."""
    _caches.append({})
    return _caches[-1]


resolved: dict[type, Rule | None] = new_cache()
_installed: dict[type, Rule | None] = new_cache()


def _forget() -> None:
    for cache in _caches:
        cache.clear()


def register(cls: type[T], reduce: Callable[[T], Any]) -> None:
    """Send instances of `cls` and of its subclasses as `reduce(obj)` says, in the form of `__reduce__`."""
    if not issubclass(type(cls), type):
        raise wrong_type("cls", "a class", cls)
    if not callable(reduce):
        raise wrong_type("reduce", "a function that takes an instance", reduce)
    if cls in (type(None), bool, int, float, str, bytes, bytearray, tuple, list, dict, set, frozenset):
        raise ValueError(f"cls cannot be {cls.__name__}, which pickle writes itself with no rule; register a subclass")
    user_rules[cls] = reduce
    _forget()
    for listener in on_register:
        listener(cls)


def register_by_name(name: tuple[str, str], find: Callable[[type], Rule | None]) -> None:
    """Ask `find` about each class that has, or whose base has, this module and qualified name."""
    _rules_by_name[name] = find
    _forget()


def registered() -> list[type]:
    return list(user_rules)


def notice_new_reducers() -> None:
    """Take account of changes to copyreg's table or to cloudpickle's."""
    global _reducer_count
    if (count := len(copyreg.dispatch_table) + len(REDUCERS)) != _reducer_count:
        _reducer_count = count
        _forget()


def rule_for(cls: type) -> Rule | None:
    try:
        return resolved[cls]
    except KeyError:
        rule = resolved[cls] = _find(cls, "rule_for")
        return rule


def installed_rule_for(cls: type) -> Rule | None:
    """The rule to apply inside other picklers: None for the types that they already handle."""
    try:
        return _installed[cls]
    except KeyError:
        rule = _installed[cls] = _find(cls, "installed_rule_for")
        return rule


def foreign_reducer(cls: type) -> Rule | None:
    """The entry for `cls` in copyreg's or cloudpickle's table, if the user or a library put it there."""
    for table in (REDUCERS, copyreg.dispatch_table):
        reduce = table.get(cls)
        if getattr(reduce, "is_farcall_hook", False):
            reduce = getattr(reduce, "displaced", None)
        # Importing Dask enters tblib for every exception and, as a partial, for tracebacks. A worker may lack it.
        function = reduce.func if type(reduce) is functools.partial else reduce
        owner = str(getattr(function, "__module__", "")).partition(".")[0]
        if reduce is not None and owner not in ("cloudpickle", "farcall", "tblib"):
            return _current_entry(table, cls) if reduce is table[cls] else reduce
    return None


def has_users_rule(cls: type) -> bool:
    """Whether `register` or an entry in a table says how instances of `cls` are pickled."""
    return bool(foreign_reducer(cls)) or any(base in user_rules for base in cls.__mro__)


def _current_entry(table: Any, cls: type) -> Rule:
    """Return a rule that looks its entry up at each use.

    An entry may be replaced without changing the count that `notice_new_reducers` watches.
    """
    return lambda obj: table[cls](obj) if cls in table else NotImplemented


def _find(cls: type, question: str) -> Rule | None:
    # The caches would otherwise keep every class of a program that makes them in a loop.
    if max(len(resolved), len(_installed)) > _MOST_CACHED_TYPES:
        _forget()
    for base in cls.__mro__:
        if base in user_rules:
            return user_rules[base]
        if (find := _rules_by_name.get((str(base.__module__), base.__qualname__))) and (rule := find(cls)):
            return rule
    for name in _candidate_files(cls):
        if rule := rule_in_file(name, cls, question):
            return rule
    return None


def rule_in_file(name: str, cls: type, question: str = "rule_for") -> Rule | None:
    file = importlib.import_module(f".rules.{name}", __package__)
    rule: Rule | None = getattr(file, question, file.rule_for)(cls)
    return rule


def reduce_made_class(cls: type) -> Any:
    """The recipe for a class that belongs to one of its library's objects, or NotImplemented."""
    library = str(cls.__module__).partition(".")[0]
    if library not in _MAKERS_OF_CLASSES:
        return NotImplemented
    return importlib.import_module(f".rules.{library}", __package__).reduce_made_class(cls)


def _candidate_files(cls: type) -> Iterator[str]:
    """Yield the names of the rule files that may have a rule for `cls`, in the order in which they are asked."""
    if name := _FILES_BY_TYPE_NAME.get(f"{cls.__module__}.{cls.__name__}"):
        yield name
    is_exception = issubclass(cls, BaseException)
    if is_exception:
        yield "exceptions"
    if is_exception or foreign_reducer(cls):
        return
    asks_for_state = has_default(cls, "__reduce__", "__reduce_ex__")
    for base in cls.__mro__:
        own = vars(base)
        if name := RULE_FILES.get(str(base.__module__).partition(".")[0]):
            yield name
        elif base is object or "__reduce__" in own or "__reduce_ex__" in own:
            break
        elif asks_for_state and "__getstate__" in own:
            # The subclass says how it is pickled, which outranks a rule for its base.
            break
    yield "builtins"
    if "__call__" in vars(cls):
        yield "compiled"
