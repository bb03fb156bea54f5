"""The rule for torch's random generators. The default ones belong to the process; any other is the user's, and is
copied.
"""

from typing import Any

import torch

from ...errors import PackError
from ..native.naming import by_name
from ..randomness.copies import reduce_copy
from ..registry import Rule


def rule_for(cls: type) -> Rule:
    return _reduce_generator


def installed_rule_for(cls: type) -> None:
    return None


def _reduce_generator(generator: Any) -> Any:
    if generator is torch.default_generator:
        return by_name("torch", "default_generator")
    if any(generator is default for default in torch.cuda.default_generators):
        raise PackError(
            "this is the default generator of a GPU of this process",
            "Leave out generator=, and the task uses that of its own GPU.",
        )
    return reduce_copy(generator)
