"""The arguments for GPUs and other generic resources, beside those of `sbatch=`."""

import pytest

from farcall.backends.slurm import gres
from farcall.backends.slurm.arguments import SbatchArguments


@pytest.mark.parametrize(
    ("users", "totals", "added"),
    [
        ("", {"GPU": 2, "ssd": 7}, "--gres=gpu:2,ssd:7"),
        ("--gres=gpu:a100:1", {"GPU": 2}, "--gres=gpu:a100:2"),
        ("--gres gpu:a100", {"GPU": 2}, "--gres=gpu:a100:2"),
        ("--gres=gpu:1g.5gb", {"GPU": 2}, "--gres=gpu:1g.5gb:2"),
        ("--gres=gpu", {"GPU": 3}, "--gres=gpu:3"),
        ("--gres=gpu:a100:4", {"GPU": 2}, ""),
        ("--gres=gpu:a100:1,gpu:v100:1", {"GPU": 2}, ""),
        ("--gres=gpu:a100:1", {"gpu:v100": 1}, "--gres=gpu:a100:1,gpu:v100:1"),
        ("--gres=none", {"GPU": 1}, "--gres=gpu:1"),
        ("--gres=ssd:1K", {"ssd": 1000}, ""),
        ("--gres=ssd:1K,tape", {"ssd": 2000}, "--gres=ssd:2000,tape:1"),
        ("--gpus=1", {"GPU": 2, "ssd": 1}, "--gpus=2 --gres=ssd:1"),
        ("-G a100:1", {"GPU": 2}, "--gpus=a100:2"),
        ("--gpus-per-node=h100:1", {"GPU": 4}, "--gpus-per-node=h100:4"),
        ("--gpus-per-task=2", {"GPU": 2}, ""),
        ("--gpus=1", {}, ""),
    ],
)
def test_the_users_model_is_kept_and_the_count_is_raised(users, totals, added):
    assert gres.arguments({"CPU": 1, **totals}, SbatchArguments(tuple(users.split()))) == added.split()


def test_a_model_in_the_environment_is_kept(monkeypatch):
    monkeypatch.setenv("SBATCH_GRES", "gpu:a100:1")
    assert gres.arguments({"GPU": 2}, SbatchArguments()) == ["--gres=gpu:a100:2"]
