"""The choices that tell the keys of one journal format from those of another."""

import pathlib
from typing import Any

from . import anatomy, forms
from .project import Project


class Dialect:
    """That of the present format."""

    def __init__(self, project: Project | None = None) -> None:
        self.project = project or Project()

    def stand_in(self, obj: Any) -> Any:
        """What counts in place of a function or an instance."""
        return obj

    def has_form(self, cls: type) -> bool:
        return forms.form_for(cls) is not None

    def recipe(self, obj: Any) -> Any:
        cls = type(obj)
        if form := forms.form_for(cls):
            return form(obj, anatomy.reduced)
        recipe = anatomy.reduced(obj)
        # As one text, which the project's folder can be found in.
        return (cls, (str(obj),)) if issubclass(cls, pathlib.PurePath) and recipe[::2] == (cls,) else recipe

    def class_members(self, members: dict[str, Any]) -> dict[str, Any]:
        if "__pydantic_core_schema__" in members:
            from .forms.pydantic import class_members

            members = class_members(members)
        code = getattr(members.get("__hash__"), "__code__", None) if "__attrs_attrs__" in members else None
        if code and code.co_filename.startswith("<attrs generated"):
            # It follows from the fields, and holds the hash of a text.
            members = members | {"__hash__": code.co_names}
        return members
