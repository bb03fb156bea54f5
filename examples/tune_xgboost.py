"""Tune XGBoost with Ray Tune on a float16 `QuantileDMatrix` pair that is built once.

`farcall.install()` is the only line that farcall adds.

    pip install "ray[tune]" xgboost
    python examples/tune_xgboost.py
"""

import tempfile

import numpy as np
import ray
import xgboost
from ray import tune

import farcall

farcall.install()


def train(config, train_dm, val_dm):
    scores = {}
    params = {"objective": "binary:logistic", "nthread": 1, **config}
    model = xgboost.train(params, train_dm, 20, evals=[(val_dm, "val")], evals_result=scores, verbose_eval=False)
    return {"loss": scores["val"]["logloss"][-1], "model": model.save_raw().hex()}


def main():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 12)).astype(np.float16)
    y = x[:, 0] * x[:, 1] + rng.normal(scale=0.3, size=len(x)) > 0
    train_dm = xgboost.QuantileDMatrix(x[:5000], y[:5000])
    val_dm = xgboost.QuantileDMatrix(x[5000:], y[5000:], ref=train_dm)

    ray.init(num_cpus=2, include_dashboard=False)
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            tune.with_parameters(train, train_dm=train_dm, val_dm=val_dm),
            param_space={"max_depth": tune.grid_search([2, 6])},
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
        for result in results:
            if result.error:
                raise result.error
            local = train(result.config, train_dm, val_dm)
            if any(result.metrics[name] != value for name, value in local.items()):
                raise SystemExit(f"{result.config}: differs from local training")
            print(f"{result.config}: loss {local['loss']:.4f}, model equals the local one byte for byte")


if __name__ == "__main__":
    main()
