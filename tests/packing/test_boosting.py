import pickle
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest

import farcall
from farcall.keys.objects import Fingerprinter

np = pytest.importorskip("numpy")
pd = pytest.importorskip("pandas")
xgboost = pytest.importorskip("xgboost")
lightgbm = pytest.importorskip("lightgbm")

from support import boosting  # noqa: E402
from support.processes import ROOT, run_script  # noqa: E402

X = np.random.default_rng(0).normal(size=(200, 3))
Y = X[:, 0] + X[:, 1] ** 2
XGB = {"nthread": 1}
LGB = {"verbose": -1, "num_threads": 1, "force_col_wise": True}


def copy_of(obj):
    return farcall.loads(farcall.dumps(obj))


def quantile_pair(x=X):
    train = xgboost.QuantileDMatrix(x, Y, nthread=1)
    return train, xgboost.QuantileDMatrix(x[:50], Y[:50], ref=train, nthread=1)


def dataset_pair(**options):
    train = lightgbm.Dataset(X, Y, params=LGB, **options).construct()
    return train, train.create_valid(X[:50], Y[:50], params=LGB).construct()


def test_random_pairs_sent_separately_train_the_same_models_in_a_fresh_process(tmp_path):
    cases = []
    for kind, (make, outcome) in boosting.KINDS.items():
        for seed in range(30):
            params, train, valid = make(seed)
            payloads = farcall.dumps(valid), farcall.dumps(train)
            cases.append((kind, seed, params, payloads, outcome(params, train, valid)))
    (tmp_path / "cases").write_bytes(pickle.dumps(cases))
    source = """
        import pickle
        from support.boosting import KINDS
        for kind, seed, params, payloads, expected in pickle.load(open("cases", "rb")):
            valid, train = map(pickle.loads, payloads)
            print(kind, seed, KINDS[kind][1](params, train, valid) == expected)
    """
    done = run_script(tmp_path, source, env={"PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1"})
    assert done.stdout.splitlines() == [f"{kind} {seed} True" for kind, seed, *_ in cases]


@pytest.mark.parametrize(
    "x",
    [
        X * 1e38 / 4,
        X * 1e-42,
        -np.abs(X) * 1e30,
        np.full_like(X, np.nan),
        np.zeros_like(X),
        np.sign(X) * 3e38,
    ],
    ids=["huge", "subnormal", "negative", "empty", "zero", "overflowing"],
)
def test_extreme_values_keep_their_bins(x):
    train, valid = quantile_pair(x)
    assert boosting.xgboost_outcome(XGB, *copy_of((train, valid))) == boosting.xgboost_outcome(XGB, train, valid)


def test_a_matrix_whose_cuts_cannot_be_matched_is_refused(monkeypatch):
    monkeypatch.setattr("farcall.packing.rules.xgboost_bins.column_with_cuts", lambda cuts: cuts[1:])
    with pytest.raises(farcall.PackError, match=r"(?s)cuts come out differently.*per_worker"):
        farcall.dumps(quantile_pair()[0])


def test_a_worker_that_computes_other_cuts_refuses_the_matrix(monkeypatch):
    payload = farcall.dumps(quantile_pair()[0])
    monkeypatch.setattr("farcall.packing.rules.xgboost_bins.column_with_cuts", lambda cuts: cuts[1:])
    with pytest.raises(farcall.UnpackError, match="cuts come out differently"):
        farcall.loads(payload)


def test_a_matrix_from_unsorted_sparse_rows_is_refused_until_they_are_sorted():
    x = boosting.scipy.sparse.csr_matrix(X * (X > -0.5))[:, ::-1]
    with pytest.raises(farcall.PackError, match=r"sort_indices\(\)"):
        farcall.dumps(xgboost.QuantileDMatrix(x, Y))
    x.sort_indices()
    pair = quantile_pair(x)
    assert boosting.xgboost_outcome(XGB, *copy_of(pair)) == boosting.xgboost_outcome(XGB, *pair)


@pytest.mark.parametrize("max_bin", [16, 37, 256])
def test_a_trained_matrix_travels_unless_its_bins_come_from_earlier_weights(max_bin):
    rng, params = np.random.default_rng(0), {**XGB, "max_bin": max_bin}
    x = rng.normal(size=(2000, 3))
    matrix = xgboost.DMatrix(x, x[:, 0], weight=rng.exponential(size=2000))
    expected = boosting.xgboost_outcome(params, matrix, matrix)
    assert boosting.xgboost_outcome(params, *copy_of((matrix, matrix))) == expected
    matrix.set_weight(rng.exponential(size=2000))
    with pytest.raises(farcall.PackError, match="other weights"):
        farcall.dumps(matrix)
    assert copy_of(matrix.slice(range(matrix.num_row()))).num_row() == 2000


class Batches(xgboost.DataIter):
    position = 0

    def reset(self):
        self.position = 0

    def next(self, input_data):
        if self.position == len(X):
            return False
        rows = slice(self.position, self.position + 50)
        input_data(data=X[rows], label=Y[rows])
        self.position += 50
        return True


def test_a_matrix_built_from_batches_travels():
    train = xgboost.QuantileDMatrix(Batches(), nthread=1)
    copy = copy_of(train)
    assert boosting.xgboost_outcome(XGB, copy, copy) == boosting.xgboost_outcome(XGB, train, train)


@pytest.mark.parametrize("kind", ["DMatrix", pytest.param("ExtMemQuantileDMatrix", marks=pytest.mark.recent)])
def test_external_memory_is_refused(kind, tmp_path):
    matrix = getattr(xgboost, kind)(Batches(cache_prefix=str(tmp_path / "cache")), nthread=1)
    with pytest.raises(farcall.PackError, match="per_worker"):
        farcall.dumps(matrix)


@pytest.mark.recent
def test_category_names_travel_so_that_prediction_recodes():
    towns = pd.Categorical(np.where(Y > 1, "Oslo", np.where(Y > 0, "Bern", "Rome")))
    train = xgboost.QuantileDMatrix(pd.DataFrame({"town": towns}), Y, enable_categorical=True)
    probe = pd.DataFrame({"town": pd.Categorical(["Rome", "Oslo"], ["Rome", "Oslo"])})
    rome, oslo = xgboost.train(XGB, copy_of(train), 5).inplace_predict(probe)
    assert rome < 0 < 1 < oslo


@pytest.mark.recent
def test_each_copy_of_a_validation_matrix_fits_each_copy_of_its_ref_and_no_other():
    train, valid = quantile_pair()
    trains, valids = [copy_of(train) for _ in range(4)], [copy_of(copy_of(valid)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outcomes = set(pool.map(boosting.xgboost_outcome, [XGB] * 4, trains, valids))
    assert outcomes == {boosting.xgboost_outcome(XGB, train, valid)}
    assert boosting.xgboost_outcome(XGB, train, valids[0]) in outcomes
    with pytest.raises(ValueError, match="reference"):
        boosting.xgboost_outcome(XGB, copy_of(quantile_pair(X + 1)[0]), valids[0])


@pytest.mark.recent
def test_ref_is_the_copy_that_came_in_the_same_payload():
    pair = quantile_pair()
    for train, valid in [copy_of(pair), copy_of(pair), copy_of(pair[::-1])[::-1], copy_of(pair[::-1])[::-1]]:
        assert valid.ref() is train
        assert train.ref is None


@pytest.mark.parametrize(
    "make", [lambda: quantile_pair()[1], lambda: xgboost.DMatrix(X[:50], Y[:50]), lambda: dataset_pair()[1]]
)
def test_bytes_are_stable_copies_are_separate_and_later_changes_travel(make):
    data = make()
    payload = farcall.dumps(data)
    assert farcall.dumps(data) == payload
    first, second = farcall.loads(payload), farcall.loads(payload)
    first.set_label(np.zeros(50))
    assert np.array_equal(second.get_label(), Y[:50].astype(np.float32))
    data.set_label(np.ones(50))
    assert copy_of(data).get_label().tolist() == [1] * 50


def test_subclasses_keep_their_type_and_attributes_or_their_own_pickling():
    class Named(xgboost.QuantileDMatrix):
        def __init__(self, name):
            super().__init__(X, Y, label_lower_bound=Y - 1, label_upper_bound=Y + 1, feature_names=list("abc"))
            self.name, self.itself = name, self

    class Own(xgboost.DMatrix):
        def __reduce__(self):
            return str, ("own",)

    named, own = copy_of((Named("sales"), Own(X)))
    assert (type(named), named.name, named.itself, named.feature_names) == (
        Named,
        "sales",
        named,
        list("abc"),
    )
    assert np.array_equal(named.get_float_info("label_upper_bound"), (Y + 1).astype(np.float32))
    assert own == "own"


def test_what_already_pickles_is_left_alone():
    for obj in (
        xgboost.train(XGB, quantile_pair()[0], 2),
        lightgbm.train(LGB, dataset_pair()[0], 2),
        lightgbm.Dataset(X, Y),
    ):
        assert b"rebuild_" not in farcall.dumps(obj)
        assert cloudpickle.dumps(copy_of(obj)) == cloudpickle.dumps(cloudpickle.loads(cloudpickle.dumps(obj)))


def test_a_copied_dataset_can_be_cross_validated_and_binned_again(capfd):
    train, _ = dataset_pair(free_raw_data=False)
    with ThreadPoolExecutor(1) as pool:
        copy = pool.submit(copy_of, train).result()
    assert capfd.readouterr().out == ""
    assert lightgbm.cv(LGB, copy, 3, stratified=False) == lightgbm.cv(LGB, train, 3, stratified=False)
    models = [lightgbm.train({**LGB, "max_bin": 7}, data, 3).model_to_string() for data in (copy, train)]
    assert models[0] == models[1]


def test_a_dataset_read_from_text_needs_no_file_on_arrival(tmp_path):
    path = tmp_path / "data.csv"
    np.savetxt(path, np.column_stack([X, Y]), delimiter=",", header="a,b,c,y", comments="")
    train = lightgbm.Dataset(path, params={**LGB, "header": True, "label_column": "name:y"}).construct()
    payload = farcall.dumps(train)
    path.unlink()
    models = [lightgbm.train(LGB, data, 3).model_to_string() for data in (farcall.loads(payload), train)]
    assert models[0] == models[1]


def test_a_validation_dataset_still_rejects_an_unrelated_training_set():
    with pytest.raises(lightgbm.basic.LightGBMError, match="Cannot set reference"):
        boosting.lightgbm_outcome(LGB, copy_of(dataset_pair()[0]), copy_of(dataset_pair()[1]))


def test_install_covers_data_that_is_older_than_it(tmp_path):
    source = """
        import pickle
        from support.boosting import KINDS
        cases = [(outcome, *make(1)) for make, outcome in KINDS.values()]
        import farcall
        farcall.install()
        for outcome, params, *pair in cases:
            copies = [pickle.loads(pickle.dumps(data)) for data in pair]
            print(outcome(params, *copies) == outcome(params, *pair))
    """
    assert run_script(tmp_path, source, env={"PYTHONPATH": str(ROOT / "tests")}).stdout.split() == ["True"] * 3


def test_fingerprints_follow_content_and_not_lineage():
    def fingerprint(obj):
        return Fingerprinter(str.encode).of(obj)

    for make in (quantile_pair, dataset_pair, lambda: [xgboost.DMatrix(X, Y)]):
        first, second = make(), make()
        assert fingerprint(first) == fingerprint(second)
        second[0].set_label(-Y)
        assert fingerprint(first) != fingerprint(second)
