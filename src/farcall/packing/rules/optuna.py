"""Refuses an Optuna trial whose study is in memory. A copy would write what it suggests to a copy of the study."""

from typing import Any

import optuna

from ...errors import PackError
from ..registry import Rule


def rule_for(cls: type) -> Rule | None:
    return _reduce_trial if issubclass(cls, optuna.Trial) else None


def installed_rule_for(cls: type) -> None:
    return None


def _reduce_trial(trial: Any) -> Any:
    if _is_in_memory(trial.storage):
        raise PackError(
            "the study of this Optuna trial is in this process's memory, so what a task suggests would be lost",
            'Suggest in the script and send the values: ex.submit(train, trial.suggest_float("lr", 0, 1)). '
            "Or give the study a storage that workers can reach: optuna.create_study(storage=url)",
        )
    return NotImplemented


def _is_in_memory(storage: Any) -> bool:
    if isinstance(storage, optuna.storages._CachedStorage):
        storage = storage._backend
    if isinstance(storage, optuna.storages.RDBStorage):
        url = storage.engine.url
        return url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:")
    return isinstance(storage, optuna.storages.InMemoryStorage)
