"""`farcall.integrations.dask.compute`, on workers that differ in what they offer."""

import pytest

import farcall

from support.dask import local_cluster

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.engine

from farcall.integrations.dask import compute  # noqa: E402

GPU, SSD = {"GPU": 1}, {"ssdGB": 100}


@pytest.fixture(scope="module")
def client():
    with local_cluster(n_workers=0) as cluster:
        for name, resources in {"plain": {}, "gpu": GPU, "ssd": SSD}.items():
            options = {**cluster.new_spec["options"], "nthreads": 2, "resources": resources}
            cluster.worker_spec[name] = {**cluster.new_spec, "options": options}
        cluster.scale(3)
        with distributed.Client(cluster, set_as_default=False) as client:
            client.wait_for_workers(3)
            yield client


def visit():
    return lambda trail: f"{trail} {distributed.get_worker().name}"


def test_delayed_stages(client):
    first = [dask.delayed(visit())(i) for i in range(6)]
    second = [dask.delayed(visit())(item) for item in first]
    futures = compute(client, [*second, 7], resources={tuple(first): GPU, tuple(second): SSD})
    assert client.gather(futures) == [*(f"{i} gpu ssd" for i in range(6)), 7]


def test_array_stages_are_not_fused(client):
    da = pytest.importorskip("dask.array")

    def mark(block, name):
        return block * 10 + (distributed.get_worker().name == name)

    first = da.ones((4, 4), chunks=2).map_blocks(mark, "gpu", dtype=float, meta=da.ones(1)._meta)
    second = first.map_blocks(mark, "ssd", dtype=float, meta=first._meta)
    stages = {tuple(dask.core.flatten(a.__dask_keys__())): need for a, need in [(first, GPU), (second, SSD)]}
    assert compute(client, second, resources=stages).result().tolist() == [[111] * 4] * 4


def test_bag_stages_keep_other_annotations(client):
    import dask.bag

    first = dask.bag.from_sequence(range(4), npartitions=4).map(visit())
    with dask.annotate(workers=["plain"]):
        second = first.map(visit())
    third = second.map(visit())
    future = compute(client, third, resources={first: GPU, third: SSD})
    assert future.result() == [f"{i} gpu plain ssd" for i in range(4)]


def test_dataframe_stages(client):
    dd, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
    step, frame = visit(), dd.from_pandas(pd.Series(["a", "b"], name="x"), npartitions=2)
    first = frame.map(step, meta=("x", object))
    second = first.map(step, meta=("x", object))
    stages = {tuple(first.__dask_keys__()): GPU, tuple(second.__dask_keys__()): SSD}
    assert list(compute(client, second, resources=stages).result()) == ["a gpu ssd", "b gpu ssd"]


def test_bad_requests(client):
    task, stranger = dask.delayed(abs)(-1), dask.delayed(abs)(-2)
    for resources, message in [
        ({(task,): {"gpu": 1}}, "Did you mean 'GPU'"),
        ({(task,): {"GPU": -1}}, "zero or more"),
        ({(stranger,): GPU}, "no such task"),
        ({(task,): GPU, task.key: {"GPU": 0.5}}, "two stages"),
        (GPU, "must look like"),
    ]:
        with pytest.raises(farcall.ResourceError, match=message):
            compute(client, task, resources=resources)
    assert compute(client, task).result() == 1
