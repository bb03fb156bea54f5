"""The choices that tell the keys of one journal format from those of another."""

import pathlib
import types
from collections.abc import Iterable
from typing import Any

from . import anatomy, forms, package_uses
from .project import Project


class Dialect:
    """The dialect of the present format."""

    # Whether the user's modules and libraries count by their content, and not only by their names.
    counts_code = True

    def __init__(self, project: Project | None = None) -> None:
        self.project = project or Project()

    def stand_in(self, obj: Any) -> Any:
        """What counts in place of a function or an instance."""
        return obj

    def form_for(self, cls: type) -> forms.Form | None:
        return forms.form_for(cls)

    def reduced(self, obj: Any) -> Any:
        return anatomy.reduced(obj)

    def recipe(self, obj: Any) -> Any:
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
        if "__pydantic_core_schema__" in members:
            from .forms.pydantic import class_members

            members = class_members(members)
        code = getattr(members.get("__hash__"), "__code__", None) if "__attrs_attrs__" in members else None
        if code and code.co_filename.startswith("<attrs generated"):
            # It follows from the fields, and holds the hash of a text.
            members = members | {"__hash__": code.co_names}
        return members
