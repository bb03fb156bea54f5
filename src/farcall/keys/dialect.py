"""Holds the choices that tell the keys of one journal format from those of another.

The walk in `canonical.py` is the same for all formats, and asks its dialect wherever they differ. The dialects of
earlier formats are in `journal/earlier/formats.py`.
"""

import pathlib
import sys
import types
from collections.abc import Iterable
from typing import Any

from . import anatomy, forms, package_uses
from .project import Project


def is_outdated(cls: type) -> bool:
    """Say whether a class of a notebook or a prompt has lost its name to another, as when its cell is run again."""
    if cls.__module__ != "__main__" or not hasattr(sys, "ps1"):
        return False
    found: object = sys.modules["__main__"]
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return isinstance(found, type) and found is not cls


class Dialect:
    """Says which parts of functions, classes and instances count in a key.

    This class is the present format's dialect.
    """

    # Whether the user's modules and libraries count by their content, and not only by their names.
    counts_code = True
    # Whether a class that a notebook has defined again differs from the new one, as `isinstance` says that it does.
    counts_outdated_classes = True

    def __init__(self, project: Project | None = None) -> None:
        self.project = project or Project()

    def stand_in(self, obj: Any) -> Any:
        """What counts in place of a function or an instance."""
        return obj

    def form_for(self, cls: type) -> forms.KeyForm | None:
        return forms.form_for(cls)

    def reduced(self, obj: Any) -> Any:
        return anatomy.reduced(obj)

    def recipe(self, obj: Any) -> Any:
        """Return the reduce tuple by which an instance counts: that of its library's form if it has one, or else its
        own.
        """
        cls = type(obj)
        if form := self.form_for(cls):
            return form(obj, self.reduced)
        recipe = self.reduced(obj)
        # As one text, which the project's folder can be found in.
        return (cls, (str(obj),)) if issubclass(cls, pathlib.PurePath) and recipe[::2] == (cls,) else recipe

    def imports_of(self, function: types.FunctionType) -> Iterable[str]:
        """The code that the function's own imports bring in, each as "module" or "module:name"."""
        return package_uses.imports_of(function)

    def function_parts(self, function: types.FunctionType) -> list[Any]:
        return anatomy.of_function(function, package_uses.used_part)

    def class_parts(self, cls: type) -> list[Any]:
        return anatomy.of_class(cls, self.class_members)

    def class_members(self, members: dict[str, Any]) -> dict[str, Any]:
        """Return a class's members without the addresses and hashes that pydantic and attrs put there."""
        if "__pydantic_core_schema__" in members:
            from .forms.pydantic import class_members

            members = class_members(members)
        code = getattr(members.get("__hash__"), "__code__", None) if "__attrs_attrs__" in members else None
        if code and code.co_filename.startswith("<attrs generated"):
            # It follows from the fields, and holds the hash of a text.
            members = members | {"__hash__": code.co_names}
        return members
