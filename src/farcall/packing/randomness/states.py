"""Lets a checkpoint bring back the states of the process-wide generators together with the task's own state."""

import importlib
from collections.abc import Mapping
from typing import Any

from .libraries import libraries


class WithStates:
    """Wraps a value so that it loads as just that value, and puts each named library's generator in the given state."""

    def __init__(self, value: object, states: Mapping[str, Any]) -> None:
        self.value, self.states = value, states

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_states, (self.value, self.states)


def restore_states(value: object, states: Mapping[str, Any]) -> object:
    for name, state in states.items():
        importlib.import_module(name)
        libraries[name].set_state(state)
    return value
