"""Objects of other libraries, each sent from this script to a fresh interpreter."""

import functools
import importlib
import random
import sys
from pathlib import Path

import beartype
import duckdb
import mpmath
import numpy as np
import pint
import pydantic
import scipy.stats
import wrapt
from scipy.fft._pocketfft import pypocketfft
from scipy.spatial import _distance_pybind

import farcall

from support.crossing import refused, send, travels

UNSENDABLE = (n for n in range(3))


def module(name, source):
    Path(f"{name}.py").write_text(source)
    sys.path.insert(0, ".")
    importlib.invalidate_caches()
    return importlib.import_module(name)


@wrapt.decorator
def plus_one(wrapped, instance, args, kwargs):
    return wrapped(*args, **kwargs) + 1


@plus_one
def countdown(n):
    """Each level adds one."""
    return n and countdown(n - 1)


@travels((4, "countdown", "Each level adds one.", 7))
def wrapt_function():
    return lambda: (countdown(3), countdown.__name__, countdown.__doc__, plus_one(lambda: 6)())


@travels((23, 4))
def wrapt_stacked_and_disabled():
    @wrapt.decorator(enabled=lambda: False)
    def never(wrapped, instance, args, kwargs):
        return 0

    class Times:
        def __init__(self, factor):
            self.factor = factor

        @wrapt.decorator
        def __call__(self, wrapped, instance, args, kwargs):
            return self.factor * wrapped(*args, **kwargs)

    stacked, locked = plus_one(never(Times(2)(plus_one(lambda: 10)))), wrapt.synchronized(lambda: 4)
    locked()
    return lambda: (stacked(), locked())


@travels((6, 6, 6, 2, 3))
def wrapt_methods():
    class Counter:
        def __init__(self):
            self.n = 5

        @plus_one
        def read(self):
            return self.n

        @plus_one
        @classmethod
        def of_class(cls):
            return 1

        @plus_one
        @staticmethod
        def static():
            return 2

    bound, unbound, of_class, static = Counter().read, Counter.read, Counter.of_class, Counter().static
    return lambda: (Counter().read(), bound(), unbound(Counter()), of_class(), static())


@travels(([1, 2], "kept", 5, 2))
def wrapt_subclasses():
    class Tagged(wrapt.ObjectProxy):
        def __init__(self, wrapped, tag):
            super().__init__(wrapped)
            self._self_tag = tag

    class Offset(wrapt.FunctionWrapper):
        def __init__(self, wrapped):
            super().__init__(wrapped, lambda wrapped, instance, args, kwargs: wrapped() + self._self_offset)
            self._self_offset = 4

    tagged, offset, plain = Tagged([1, 2], "kept"), Offset(lambda: 1), wrapt.CallableObjectProxy(len)
    return lambda: (list(tagged), tagged._self_tag, offset(), plain("ab"))


@travels((True, 3))
def wrapt_in_a_module():
    source = """
import wrapt
running = (n for n in ())
@wrapt.decorator
def same(wrapped, instance, args, kwargs):
    return running and wrapped(*args, **kwargs)
@same
def work(): pass
class Model:
    @same
    def run(self): return 3
"""
    decorated = module("decorated", source)
    work, run = decorated.work, decorated.Model().run
    return lambda: (work is sys.modules["decorated"].work, run())


class Point(pydantic.BaseModel):
    x: int


@pydantic.validate_call(validate_return=True)
def total(point: "Point", n: int) -> float:
    return point.x + (n and total(point, n - 1))


@pydantic.validate_call(config={"defer_build": True})
def deferred(point: "Point"):
    return point.x


@travels(("6.0", 4, "ValidationError"))
def validate_call_beside_a_global_that_cannot_travel():
    def task():
        try:
            total({"x": "many"}, 1)
        except ValueError as error:
            return repr(total({"x": "2"}, "2")), deferred({"x": "4"}), type(error).__name__

    return task


@travels(([(42,)], [(1,)]))
def nanobind_function():
    connect, database = duckdb.connect, farcall.per_worker(duckdb.connect)
    return lambda: (connect().sql("select 42").fetchall(), database.sql("select 1").fetchall())


@travels([(7,)])
def nanobind_method():
    execute = duckdb.DuckDBPyConnection.execute
    return lambda: execute(duckdb.connect(), "select 7").fetchall()


@refused("DuckDBPyConnection")
def method_of_a_connection():
    return duckdb.connect().execute


@travels((4, [5.0]))
def pybind11_functions():
    size, distance = pypocketfft.good_size, _distance_pybind.pdist_euclidean
    return lambda: (size(4, True), distance(np.array([[0.0, 0], [3, 4]])).tolist())


@travels(True)
def pybind11_method():
    from scipy.optimize._highspy._core import _Highs

    version = _Highs.version
    return lambda: version(_Highs()) == _Highs().version()


@travels([("BeartypeCallHintParamViolation", True)] * 2)
def beartype_violation():
    @beartype.beartype
    def double(n: int):
        return 2 * n

    errors = []
    for culprit in "seven", ["seven", UNSENDABLE]:
        try:
            double(culprit)
        except Exception as error:
            errors.append(error)
    return lambda: [(type(error).__name__, "'seven'" in str(error)) for error in errors]


@travels((("shown", "inner"), "inner!", ("inner",)))
def exception_with_its_own_args():
    class Masked(Exception):
        @property
        def args(self):
            return "shown", *super().args

        def __str__(self):
            return f"{super().__str__()}!"

    error = Masked("inner")
    return lambda: (error.args, str(error), BaseException.args.__get__(error))


@travels((["ls"], "failed"))
def exception_whose_args_is_a_field():
    class Failed(Exception):
        args = None

        def __init__(self, args):
            super().__init__("failed")
            self.args = args

    error = Failed(["ls"])
    return lambda: (error.args, str(error))


UNITS = pint.UnitRegistry()
UNITS.define("shift = 8 * hour")


@refused("global UNITS: a copy of this Pint registry")
def pint_registry_of_the_script():
    return lambda: UNITS.hour


@refused("its registry: a copy of this Pint registry")
def pint_quantity_of_the_script():
    return 2 * UNITS.shift


@travels((16001, 1))
def pint_registry_of_a_module():
    units = module("units", "import pint\nureg = pint.UnitRegistry()\nureg.define('shift = 8 * hour')").ureg
    work, make, unit = 2 * units.kiloshift, units.Quantity, units.hour
    return lambda: (round((work + make(1, "hour")).m_as(unit)), (1 * units.hour).m_as(unit))


@travels(90)
def pint_application_registry():
    units = pint.get_application_registry()
    half = 30 * units.minute
    return lambda: (half + 1 * units.hour).m_as("minute")


@travels(90)
def pint_quantity_of_a_registry_that_is_set_for_the_application():
    default = pint.get_application_registry().get()
    pint.set_application_registry(UNITS)
    try:
        payload = farcall.dumps(1.5 * UNITS.hour)
        assert not farcall.check(2 * UNITS.shift).ok
    finally:
        pint.set_application_registry(default)
    return lambda: farcall.loads(payload).m_as("minute")


@travels(("0.333333333333333333333333333333", "3.14159265358979323846264338328", "0.841470984807896506652502321630"))
def mpmath_at_its_default_precision():
    from mpmath import mp, mpf, nstr, pi, sin

    def task():
        with mp.workdps(40):
            return tuple(nstr(x, 30, strip_zeros=False) for x in (mpf(1) / 3, +pi, sin(1)))

    return task


@travels((True, True, True, True))
def mpmath_numbers_keep_every_digit():
    def make():
        with mpmath.workdps(50):
            third = mpmath.mpf(1) / 3
            return third, mpmath.mpc(1, third), mpmath.matrix([third]), mpmath.iv.mpf([third, 1])

    numbers = make()
    return lambda: tuple(a == b for a, b in zip(numbers, make(), strict=True))


@refused("other than mp")
def mpmath_clone():
    return mpmath.mp.clone().mpf(1)


@travels([True] * 8)
def process_wide_generators():
    uniform, gauss, normal = random.random, functools.partial(random.gauss, 0, 1), np.random.normal
    hidden, bits = np.random.mtrand._rand, np.random.Generator(np.random.get_bit_generator())
    norm, frozen, joint = scipy.stats.norm, scipy.stats.poisson(1e9), scipy.stats.multivariate_normal([0])

    def after_seeding(draw):
        random.seed(1)
        np.random.seed(1)
        return draw()

    draws = uniform, gauss, normal, hidden.rand, bits.random, norm.rvs, frozen.rvs, joint.rvs
    return lambda: [after_seeding(draw) == after_seeding(draw) for draw in draws]


@travels([False] * 3)
def generators_of_the_user_are_still_copied():
    draws = random.Random(1).random, np.random.RandomState(1).rand, scipy.stats.norm().rvs
    draws[2].__self__.random_state = 1
    return lambda: [
        (random.seed(1), np.random.seed(1), draw()) == (random.seed(1), np.random.seed(1), draw()) for draw in draws
    ]


if __name__ == "__main__":
    send()
