"""Seeded random training and validation sets, and everything that training on them shows.

`python -m support.boosting KIND COUNT`, run in tests/, counts identical, refused and wrong copies.
"""

import collections
import sys

import numpy as np
import pandas as pd
import scipy.sparse

import farcall

COLUMNS = [
    lambda rng, n: rng.normal(size=n),
    lambda rng, n: rng.normal(size=n) * 10.0 ** rng.integers(-12, 4),
    lambda rng, n: -rng.exponential(size=n) * 10.0 ** rng.integers(-8, 4),
    lambda rng, n: rng.exponential(size=n) + rng.integers(0, 1000),
    lambda rng, n: rng.integers(-3, rng.integers(-2, 400), size=n).astype(float),
    lambda rng, n: np.where(rng.random(n) < 0.9, 0, rng.normal(size=n)),
    lambda rng, n: np.full(n, rng.choice([0, 1, -1, rng.normal(), rng.normal() * 1e-6, np.nan])),
]


def random_table(rng, rows):
    x = np.column_stack([COLUMNS[k](rng, rows) for k in rng.integers(len(COLUMNS), size=rng.integers(1, 7))])
    x[:, 0] = rng.normal(size=rows)
    signal = x[:, 0] + sum(np.nan_to_num(column) > np.median(np.nan_to_num(column)) for column in x.T)
    x[rng.random(x.shape) < rng.choice([0, 0, 0.1, 0.85])] = np.nan
    layout = rng.choice(["float16", "float32", "float64", "sparse", "frame"])
    if layout == "sparse":
        return scipy.sparse.csr_matrix(np.nan_to_num(x)), signal
    if layout == "frame":
        frame = pd.DataFrame(x).add_prefix("x")
        for name, kinds in (
            ("town", ["Oslo", "Zürich", "Bern", "Rome", "unused"]),
            ("size", [30, 10, 20, 7, 9]),
        ):
            codes = rng.integers(-1, 4, size=rows)
            frame[name] = pd.Categorical.from_codes(codes, kinds)
            signal = signal + (codes == 2)
        return frame, signal
    with np.errstate(over="ignore"):
        x = x.astype(layout)
    x[np.isinf(x)] = 0
    return x, signal


def random_case(rng):
    """The objective's kind, and (table, fields) for the training set and the validation set."""
    rows = int(rng.choice([40, 300, 1500]))
    x, signal = random_table(rng, rows + 40)
    kind = rng.choice(["regression", "classes", "ranking"])
    label = signal if kind == "regression" else np.digitize(signal, np.quantile(signal, [0.3, 0.7]))
    weighted = rng.random() < 0.5
    parts = []
    for part in (slice(rows), slice(rows, None)):
        fields = {"label": label[part]}
        if kind == "ranking":
            fields["group"] = [10] * (len(label[part]) // 10)
        if weighted:
            fields["weight"] = rng.exponential(size=len(label[part]))
        parts.append((x[part].copy(), fields))
    return kind, parts


def xgboost_case(seed, quantile=True):
    import xgboost

    rng = np.random.default_rng(seed)
    kind, parts = random_case(rng)
    params = {"nthread": 1, "max_bin": int(rng.choice([2, 5, 32, 256, 700])), "max_depth": 4}
    params |= {
        "regression": {},
        "classes": {"objective": "multi:softprob", "num_class": 3},
        "ranking": {"objective": "rank:ndcg"},
    }[kind]
    options = {"enable_categorical": True, "nthread": 1, "missing": rng.choice([np.nan, np.nan, 0, -1])}
    margins, targets, feature_weights = rng.random(3) < 0.25
    matrices = []
    for x, fields in parts:
        if options["missing"] == options["missing"] and isinstance(x, np.ndarray):
            x[np.isnan(x)] = options["missing"]
        if kind == "ranking" and "weight" in fields:
            fields["weight"] = fields["weight"][::10].copy()
        if kind == "regression" and targets:
            fields["label"] = np.column_stack([fields["label"], -(fields["label"] ** 2)])
        if margins:
            fields["base_margin"] = rng.normal(size=(x.shape[0], 3) if kind == "classes" else fields["label"].shape)
        if feature_weights:
            fields["feature_weights"] = np.arange(1.0, x.shape[1] + 1)
            params["colsample_bynode"] = 0.6
        if quantile:
            ref = matrices[0] if matrices else None
            matrices.append(xgboost.QuantileDMatrix(x, max_bin=params["max_bin"], ref=ref, **fields, **options))
        else:
            matrices.append(xgboost.DMatrix(x, **fields, **options))
        if isinstance(x, np.ndarray):
            x[:] = 0
    return params, *matrices


def xgboost_outcome(params, train, valid):
    import xgboost

    scores = {}
    model = xgboost.train(params, train, 4, evals=[(valid, "valid")], evals_result=scores, verbose_eval=False)
    return bytes(model.save_raw()), repr(scores), model.predict(valid).tobytes()


def lightgbm_case(seed):
    import lightgbm

    rng = np.random.default_rng(seed)
    kind, parts = random_case(rng)
    params = {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 3, "force_col_wise": True}
    params |= {
        "regression": {"linear_tree": bool(rng.random() < 0.3)},
        "classes": {"objective": "multiclass", "num_class": 3},
        "ranking": {"objective": "lambdarank"},
    }[kind]
    extras = {
        "max_bin": 15,
        "zero_as_missing": True,
        "use_missing": False,
        "min_data_in_bin": 1,
        "subsample_for_bin": 200,
        "enable_bundle": False,
        "max_bin_by_feature": [9] * parts[0][0].shape[1],
    }
    params |= {name: value for name, value in extras.items() if rng.random() < 0.2}
    if params.get("linear_tree"):
        params.pop("zero_as_missing", None)
    scored, positioned, keeps_raw, subset = rng.random(4) < 0.3
    datasets = []
    for x, fields in parts:
        if scored:
            fields["init_score"] = rng.normal(size=(x.shape[0], 3) if kind == "classes" else x.shape[0])
        if positioned and kind == "ranking":
            fields["position"] = rng.integers(3, 9, size=x.shape[0])
        reference = datasets[0] if datasets else None
        dataset = lightgbm.Dataset(x, reference=reference, params=params, free_raw_data=not keeps_raw, **fields)
        datasets.append(dataset.construct())
        if isinstance(x, np.ndarray):
            x[:] = 0
    if subset:
        datasets[0] = datasets[0].subset(list(range(30))).construct()
    return params, *datasets


def lightgbm_outcome(params, train, valid):
    import lightgbm

    scores = {}
    model = lightgbm.train(params, train, 4, valid_sets=[valid], callbacks=[lightgbm.record_evaluation(scores)])
    return model.model_to_string(), repr(scores)


KINDS = {
    "QuantileDMatrix": (xgboost_case, xgboost_outcome),
    "DMatrix": (lambda seed: xgboost_case(seed, quantile=False), xgboost_outcome),
    "Dataset": (lightgbm_case, lightgbm_outcome),
}


def verdict(kind, seed):
    make, outcome = KINDS[kind]
    params, train, valid = make(seed)
    # Training leaves caches behind, so half of the cases are sent after it.
    if seed % 2:
        outcome(params, train, valid)
    try:
        payloads = [farcall.dumps(valid), farcall.dumps(train)]
    except farcall.PackError as error:
        print(seed, error.reason)
        return "refused"
    valid_copy, train_copy = map(farcall.loads, payloads)
    if outcome(params, train_copy, valid_copy) == outcome(params, train, valid):
        return "identical"
    print(seed, "wrong")
    return "wrong"


if __name__ == "__main__":
    print(dict(collections.Counter(verdict(sys.argv[1], seed) for seed in range(int(sys.argv[2])))))
