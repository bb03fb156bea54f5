"""Arrays, tensors and memoryviews that share memory in a call share it in the task, and in its result."""

import array
import ctypes
import random

import pytest

import farcall
from farcall.packing.inspection.disjoint import are_disjoint
from farcall.packing.parts import pack, unpack

from support.engines import backend_url, engine
from support.processes import run_script

np = pytest.importorskip("numpy")

ENGINES = ["local", *(pytest.param(name, marks=[engine, pytest.mark.slow]) for name in ("dask", "ray"))]


def sent(obj):
    return farcall.loads(farcall.dumps(obj))


def sent_in_parts(obj):
    packed = pack(obj)
    return unpack(b"".join(packed.pieces), [bytearray(buffer.raw()) for buffer in packed.buffers])


def random_view(base, choose):
    view = base
    for _ in range(choose.randrange(4)):
        step = choose.choice(["slice", "slice", "slice", "index", "transpose", "bytes", "broadcast"])
        if step == "slice":
            starts = [choose.randrange(count) for count in view.shape]
            steps = [choose.choice([1, 1, 2, 3, -1, -2]) for _ in starts]
            view = view[(*(slice(start, None, by) for start, by in zip(starts, steps, strict=True)), ...)]
        elif step == "index" and view.ndim:
            view = view[..., choose.randrange(view.shape[-1])]
        elif step == "transpose":
            view = view.T
        elif step == "bytes" and view.ndim and view.flags.c_contiguous and view.dtype != object:
            view = view.view("u1")
        elif step == "broadcast":
            view = np.broadcast_to(view, (2, *view.shape))
    return view[...]


@pytest.mark.parametrize("dtype", ["i8", ">i2", object])
def test_a_write_to_any_view_shows_where_it_would_have_shown(dtype):
    choose = random.Random(1)
    for _ in range(250):
        shape = choose.choice([(24,), (5, 6), (3, 4, 5)])
        base = np.arange(np.prod(shape)).astype(dtype).reshape(shape, order=choose.choice("CF"))
        views = [random_view(base, choose) for _ in range(choose.randint(2, 4))]
        copies = sent(views)
        for mark, (view, copy) in enumerate(zip(views, copies, strict=True), 100):
            assert copy.dtype == view.dtype and (copy.flags.writeable == view.flags.writeable or dtype is object)
            assert copy.flags.aligned
            if view.flags.writeable:
                view[...] = copy[...] = np.arange(view.size).reshape(view.shape) % 50 + mark
            assert [each.tolist() for each in copies] == [each.tolist() for each in views]


def test_only_the_items_of_the_views_travel():
    matrix = np.full((1000, 1000), 7.0)
    matrix[:, 3:5] = 1
    for views in [matrix[5]], [matrix[0], matrix[-1]], [matrix[:, 0], matrix[:, 9]], [matrix[:, 3:5], matrix[9:, 4]]:
        assert len(farcall.dumps(views)) < 17_000
    assert np.float64(7).tobytes() not in farcall.dumps([matrix[:, 3], matrix[9, 3:5]])


def test_a_large_array_is_the_same_buffer_whichever_views_go_with_it():
    matrix = np.random.default_rng(0).random((300, 300))
    for view in matrix[7], matrix[:, 8], matrix.T:
        (buffer,) = pack([view, matrix]).buffers
        assert np.shares_memory(np.asarray(buffer.raw()), matrix) and buffer.raw() == matrix.tobytes()
        part, whole = sent_in_parts([view, matrix])
        whole += 1
        assert (part == view + 1).all()


class Tagged(np.ndarray):
    pass


def test_subclasses_records_and_masks():
    values, records = np.arange(6.0), np.zeros(3, [("x", "f8"), ("when", "M8[s]")]).view(np.recarray)
    tagged, masked = values[:3].view(Tagged), np.ma.array(values, mask=[0, 0, 1, 0, 0, 0], fill_value=-1)
    tagged.unit = "m"
    values, tagged, masked, tail, records, xs = sent([values, tagged, masked, masked[3:], records, records.x])
    values += 1
    tail[0] = np.ma.masked
    records[1].x = 5
    assert (type(tagged), tagged.unit, tagged.tolist()) == (Tagged, "m", [1, 2, 3])
    assert masked.filled().tolist() == [1, 2, -1, -1, 5, 6] and xs.tolist() == [0, 5, 0]


def test_an_array_of_objects_may_hold_its_own_view():
    cells = np.empty(3, object)
    cells[0] = [cells[1:]]
    cells = sent(cells)
    cells[2] = "new"
    assert cells[0][0].tolist() == [None, "new"]


def test_records_that_hold_objects_are_refused_only_if_they_overlap():
    records = np.zeros(4, [("name", object), ("x", "f8")])
    assert len(sent([records[:2], records[2:]])[1]) == 2
    with pytest.raises(farcall.PackError, match=r"view\.copy\(\)"):
        farcall.dumps([records["x"], records])
    assert sent([records["x"].copy(), records])[0].tolist() == [0] * 4


@pytest.mark.parametrize(
    "make", [bytearray, lambda data: array.array("B", data), lambda data: (ctypes.c_ubyte * 8)(*data)]
)
def test_views_of_a_buffer_follow_it(make):
    owner = make(bytes(range(8)))
    bytewise = memoryview(owner).cast("B")
    owner, numbers, odd, frozen = sent([owner, np.frombuffer(owner, "u1")[2:], bytewise[::-2], bytewise.toreadonly()])
    owner[7] = 70
    assert (numbers[-1], odd.tolist(), frozen[7], frozen.readonly) == (70, [70, 5, 3, 1], 70, True)
    assert len(farcall.dumps(memoryview(bytearray(100_000))[:10])) < 300


def test_a_frame_and_its_column_stay_as_independent_as_pandas_keeps_them():
    pd = pytest.importorskip("pandas", "3")
    columns = {"x": [1.0, 2.0], "n": pd.array([1, 2], "Int64"), "c": pd.Categorical([1, 2]), "s": ["a", "b"]}
    frame = pd.DataFrame({**columns, "t": pd.to_datetime([1, 2], utc=True)})
    state = np.zeros(2)
    parts = [*(frame[name] for name in frame), frame[:1], frame.assign(z=1), frame.set_index("t"), pd.Index(frame.c)]
    copy, copies, state, head = sent([frame, parts, state, state[:1]])
    for name in frame:
        copy.at[0, name] = copy.at[1, name]
    state += 1
    assert not copy.equals(frame) and head[0] == 1
    assert all(arrived.equals(part) for arrived, part in zip(copies, parts, strict=True))


def test_rows_are_disjoint_unless_their_memory_overlaps():
    matrix = np.zeros((4, 4))
    assert are_disjoint(list(matrix)) and are_disjoint(list(matrix.T))
    assert not are_disjoint([{"window": matrix[:2]}, [matrix[1:]]])


@pytest.mark.parametrize("name", ENGINES)
def test_tasks_give_what_plain_calls_give(tmp_path, name):
    source = """
        import joblib, numpy as np, farcall, farcall.integrations.joblib

        class Particles:
            def __init__(self, count):
                self.state = np.zeros(2 * count)
                self.position = self.state[:count]
            def step(self):
                self.state += 1
                return self.position.sum()

        def bump(whole, part=None):
            whole += 1
            return whole.sum() if part is None else part.sum()

        def split(count):
            whole = np.zeros(count)
            return whole, whole[::2]

        if __name__ == "__main__":
            with farcall.Executor(workers=1) as ex:
                for count in 4, 200_000:
                    assert ex.submit(Particles(count).step).result() == count
                    assert list(ex.map(Particles.step, [Particles(count) for _ in range(3)])) == [count] * 3
                    assert ex.submit(Particles.step, farcall.share(Particles(count))).result() == count
                    assert ex.submit(bump, *split(count)).result() == count / 2
                    pair = ex.submit(split, count)
                    assert ex.submit(lambda pair: bump(*pair), pair).result() == bump(*pair.result()) == count / 2
                series = np.zeros(300)
                windows = [series[start : start + 5] for start in range(200)]
                assert set(ex.map(bump, windows)) == {5}
                with joblib.parallel_config(backend="farcall", executor=ex):
                    parallel = joblib.Parallel(2, batch_size=10)
                    assert set(parallel(joblib.delayed(bump)(window) for window in windows)) == {5}
                    assert set(parallel(joblib.delayed(bump)(series, window) for window in windows)) == {5}
    """
    with backend_url(name) as url:
        run_script(tmp_path, source, env={"FARCALL_BACKEND": url})


@pytest.mark.large
def test_tensors(monkeypatch):
    torch = pytest.importorskip("torch")
    state = torch.arange(6.0)
    named = state[4:]
    named.unit = "m"
    parts = [state, state[:3], torch.nn.Parameter(state[1::2]), named, state.numpy()[:2], state.view(torch.int32)]
    state, head, weights, named, numbers, bits = sent(parts)
    state += 1
    assert [head.tolist(), weights.tolist(), named.tolist(), numbers.tolist()] == [[1, 2, 3], [2, 4, 6], [5, 6], [1, 2]]
    assert weights.requires_grad and named.unit == "m" and bits.equal(state.view(torch.int32))

    for dtype in torch.bfloat16, torch.uint16, torch.complex64:
        matrix = torch.arange(40_000).reshape(200, 200).to(dtype)
        for views in [matrix[3]], [matrix[:, 5], matrix[1:, 5]], [matrix[:0]]:
            assert len(farcall.dumps(views)) < 3000
            assert [view.tolist() for view in sent(views)] == [view.tolist() for view in views]
    assert sent((matrix * 1j)[3].conj()).equal((matrix * -1j)[3])
    assert sent(torch.eye(3).to_sparse()).to_dense().equal(torch.eye(3))

    # As on a GPU, whose memory cannot be read in place.
    monkeypatch.setattr("farcall.packing.views.torch._is_in_main_memory", lambda tensor: False)
    state, tail = sent([state, state[4:]])
    state += 1
    assert tail.tolist() == [6, 7]


def test_a_journal_tells_views_from_equal_copies_and_resumes_both(tmp_path):
    source = """
        import sys, numpy as np, farcall

        def bump(whole, part):
            print("ran")
            whole += 1
            return int(part.sum())

        whole = np.zeros(4)
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            parts = [whole[:2].copy(), whole[:2], whole[:2].copy()]
            print([ex.submit(bump, whole, part).result() for part in parts[int(sys.argv[1]) :]])
    """
    assert run_script(tmp_path, source, 0).stdout.split("\n") == ["ran"] * 3 + ["[0, 2, 0]", ""]
    assert run_script(tmp_path, source, 1).stdout == "[2, 0]\n"
