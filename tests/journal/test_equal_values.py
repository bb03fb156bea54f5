"""Equal values have equal keys in every process, whatever was done to read them; and unequal ones do not."""

import pytest

from support.resuming import Job

pytestmark = pytest.mark.slow

# For each kind: how to make one from the number n, and a use that must change nothing.
KINDS = {
    "frame": ("pd.DataFrame({'a': [1, n], 'b': ['x', 'y']})", "x['a'], x.loc[0], x.describe(), x.index.is_unique"),
    "series": ("pd.Series([1.0, n], pd.date_range('2020', periods=2))", "x['2020-01-01'], x.index.inferred_freq"),
    "multi_index": ("pd.Series([1, n], pd.MultiIndex.from_tuples([(1, 'a'), (2, 'b')]))", "x[1], x.index.values"),
    "categorical": ("pd.Categorical(['a', str(n)])", "x.categories.get_loc('a'), x.value_counts()"),
    "pydantic": ("Settings(rate=n, tags={'a', 'b', 'c'}, name='x')", "x.model_dump(), Settings.model_json_schema()"),
    "attrs": ("Point(n, frozenset('abc'))", "hash(x)"),
    "ridge": ("linear_model.Ridge(n).fit(X, y)", "x.predict(X)"),
    "forest": ("ensemble.RandomForestClassifier(n, random_state=0).fit(X, y)", "x.predict(X)"),
    "neighbours": ("neighbors.KNeighborsClassifier(n, algorithm='kd_tree').fit(X, y)", "x.predict(X)"),
    "pipeline": ("pipeline.make_pipeline(preprocessing.StandardScaler(), svm.SVC(C=n)).fit(X, y)", "x.predict(X)"),
    "distribution": ("stats.gamma(n)", "x.rvs(3), x.mean()"),
    "multivariate": ("stats.multivariate_normal([0, n])", "x.rvs(3), x.pdf([0, 0])"),
    "sparse": ("sparse.csr_array(X * n)", "x.has_sorted_indices, x @ X.T"),
    "spline": ("interpolate.CubicSpline([0, 1, 2], [0, n, 0])", "x(0.5)"),
    "tree": ("spatial.KDTree(X * n)", "x.query(X)"),
    "arrow": ("pa.table({'a': [1, n]})", "x.to_pandas()"),
    "masked": ("np.ma.masked_equal([0, n], 0)", "x.sum()"),
    "records": ("np.array([(1, n)], np.dtype([('a', 'i1'), ('b', 'f8')], align=True))", "x['b']"),
    "booster": ("xgboost.train({'nthread': 1}, xgboost.DMatrix(X, y), n)", "x.inplace_predict(X)"),
    "path": ("pathlib.PurePosixPath('a', str(n))", "str(x), hash(x)"),
}
SOURCE = """
import pathlib, attrs, joblib, numpy as np, pandas as pd, pyarrow as pa, pydantic, xgboost, farcall.integrations.joblib
from scipy import interpolate, sparse, spatial, stats
from sklearn import ensemble, linear_model, model_selection, neighbors, pipeline, preprocessing, svm

class Settings(pydantic.BaseModel):
    rate: float
    tags: set[str]
    name: str

@attrs.frozen
class Point:
    x: int
    names: frozenset

def take(kind, x): ran(kind)
def scoring(model, X, y): return ran("search") or model.score(X, y)

X, y, n = np.random.default_rng(0).random((12, 2)), np.arange(12) % 2, int(sys.argv[1])
with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
    for kind, (make, use) in {kinds}.items():
        x = eval(make)
        if sys.argv[2:]:
            eval(use)
        ex.submit(take, kind, x).result()
    with joblib.parallel_config(backend="farcall", executor=ex):
        search = model_selection.GridSearchCV(svm.SVC(), dict(C=[n, n / 7]), cv=2, scoring=scoring, n_jobs=2)
        print(search.fit(X, y).cv_results_["mean_test_score"].tolist())
"""


def test_many_kinds_resume_and_so_does_a_grid_search(tmp_path):
    for library in "attrs", "pandas", "pyarrow", "pydantic", "sklearn", "xgboost":
        pytest.importorskip(library)
    job, source = Job(tmp_path), SOURCE.format(kinds=KINDS)
    first = job.run(source, 2)
    assert first.ran == sorted([*KINDS, *["search"] * 4])
    assert job.run(source, 2, "after use") == (first.value, [], "")
    assert job.run(source, 3).ran == first.ran
