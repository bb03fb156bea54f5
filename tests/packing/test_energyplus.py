import copy
import ctypes
import functools
import gc
import pickle
import weakref

import pytest

import farcall

EnergyPlusAPI = pytest.importorskip("pyenergyplus.api").EnergyPlusAPI

from support.processes import ROOT, run_script, write_script  # noqa: E402
from support.simulation import MODEL, Simulation, run  # noqa: E402

pytestmark = pytest.mark.slow

ENV = {"PYTHONPATH": str(ROOT / "tests")}
REFUSALS = {"PackError"}


def copy_of(obj):
    return farcall.loads(farcall.dumps(obj))


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    """EnergyPlus's functional API writes output files into the working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def expected():
    temperatures = Simulation().run()
    assert len(temperatures) == 96 and len(set(temperatures)) > 90
    return temperatures


def test_each_load_in_a_fresh_process_has_its_own_state(tmp_path, expected):
    simulation = Simulation()
    payload = farcall.dumps(simulation)
    assert farcall.dumps(simulation) == payload
    (tmp_path / "payload").write_bytes(payload)
    source = """
        import pickle
        first, second = [pickle.load(open("payload", "rb")) for _ in range(2)]
        import farcall
        third = farcall.loads(farcall.dumps(second))
        print([simulation.run() for simulation in (first, second, third)])
    """
    assert run_script(tmp_path, source, env=ENV).stdout == f"{[expected] * 3}\n"
    assert simulation.run() == expected


def test_a_state_that_has_run_is_refused_until_it_is_reset(expected):
    simulation = Simulation()
    simulation.run()
    with pytest.raises(farcall.PackError, match=r"(?s)\.state.*has run.*reset_state"):
        farcall.dumps(simulation)
    with pytest.raises(farcall.PackError, match="has run"):
        pickle.dumps(simulation.state)
    simulation.api.state_manager.reset_state(simulation.state)
    simulation.set_up()
    assert copy_of(simulation).run() == expected
    simulation.api.state_manager.delete_state(simulation.state)
    with pytest.raises(farcall.PackError, match="deleted"):
        farcall.dumps(simulation)


def test_a_run_through_the_c_library_is_noticed(tmp_path):
    api = EnergyPlusAPI()
    state = api.state_manager.new_state()
    words = (ctypes.c_char_p * 4)(b"energyplus", b"-d", bytes(tmp_path), MODEL.encode())
    assert api.api.energyplus(ctypes.c_void_p(state), 4, words) == 0
    with pytest.raises(farcall.PackError, match="has run"):
        farcall.dumps(state)


def test_a_cached_copy_never_gives_the_previous_run(expected):
    cached = copy_of(Simulation())
    manager = cached.api.state_manager
    assert cached.run() == expected
    with pytest.raises(farcall.FarcallError, match="already run"):
        cached.run()
    manager.reset_state(cached.state)
    with pytest.raises(farcall.FarcallError, match="lost the callbacks"):
        cached.run()
    cached.set_up()
    assert cached.run() == expected
    manager.delete_state(cached.state)
    with pytest.raises(farcall.FarcallError, match="deleted"):
        cached.run()


def test_a_rebuilt_api_takes_no_plain_number_even_the_address_of_a_state():
    api = EnergyPlusAPI()
    state = api.state_manager.new_state()
    rebuilt, ask, psychrometrics = copy_of((api, api.exchange.warmup_flag, api.functional.psychrometrics(state)))
    for use in (
        functools.partial(run, rebuilt),
        rebuilt.state_manager.delete_state,
        rebuilt.verify_api_version_match,
        ask,
        lambda number: psychrometrics.enthalpy(number, 20, 0.01),
    ):
        for number in (int(state), 4096, None):
            with pytest.raises(farcall.UnpackError, match="not an EnergyPlus state of process"):
                use(number)


def test_parts_attributes_and_declarations_of_an_api_travel():
    api = EnergyPlusAPI()
    api.site = "Denver"
    api.api.strlen.restype = ctypes.c_size_t
    state = api.state_manager.new_state()
    density = api.functional.glycol(state, "water").density(state, 20)
    with pytest.raises(farcall.PackError, match=r"api\.functional\.glycol"):
        farcall.dumps(api.functional.glycol(state, "water"))
    api, runtime, state = copy_of((api, api.runtime, state))
    assert (api.site, api.runtime, api.api.strlen.restype) == ("Denver", runtime, ctypes.c_size_t)
    assert api.functional.glycol(state, "water").density(state, 20) == density
    assert copy.deepcopy(state) is state


def test_a_callback_may_be_half_built_when_the_state_is_set_up():
    def count(simulation, calls, state):
        calls.append(state)

    simulation = Simulation()
    callback = functools.partial(count, simulation, [])
    simulation.api.runtime.callback_begin_new_environment(simulation.state, callback)
    simulation, calls = copy_of(callback).args
    simulation.run()
    assert calls == [simulation.state]


def test_copies_are_freed():
    simulation = copy_of(Simulation())
    simulation.run()
    alive, free = weakref.ref(simulation), simulation.state.record.free
    del simulation
    gc.collect()
    assert alive() is None and not free.alive


def test_another_engine_version_is_reported(monkeypatch):
    payload = farcall.dumps(EnergyPlusAPI())
    monkeypatch.setattr("pyenergyplus.func.EnergyPlusVersion.__str__", lambda self: "9.6.0-build")
    with pytest.raises(farcall.UnpackError, match=r"has EnergyPlus 9\.6\.0, but the sender has"):
        farcall.loads(payload)


def test_a_state_older_than_farcall_is_refused_wherever_it_sits(tmp_path, expected):
    sender = """
        import pickle, types
        from multiprocessing.reduction import ForkingPickler
        import cloudpickle
        from support.simulation import Simulation, run

        old = Simulation()
        api, stray = old.api, old.state
        import farcall

        def uses_global():
            run(api, stray)

        def closing_over(enclosed):
            return lambda: run(api, enclosed)

        def refusal(dumps, obj):
            try:
                dumps(obj)
            except farcall.PackError as error:
                assert "before farcall was imported" in error.reason and "new_state()" in error.advice
                return error.path
            raise AssertionError(f"sent {obj}")

        assert "stray" in refusal(farcall.dumps, uses_global)
        assert "enclosed" in refusal(farcall.dumps, closing_over(stray))
        assert ".state" in refusal(farcall.dumps, old)
        assert "deep" in refusal(farcall.dumps, [{"deep": (1, stray)}])
        refusal(farcall.dumps, stray)
        assert not farcall.check(old).ok
        numbers = [0, -16, 1 << 21, 1 << 40, 1 << 70, id(old), stray + 16]
        assert farcall.loads(farcall.dumps(numbers)) == numbers

        farcall.install()
        refusal(cloudpickle.dumps, uses_global)
        refusal(ForkingPickler.dumps, (api.runtime, stray))
        with open("payloads", "wb") as file:
            for obj in (Simulation(api), api, stray):
                cloudpickle.dump(obj, file)
        print(old.run())
    """
    assert run_script(tmp_path, sender, env=ENV).stdout == f"{expected}\n"
    receiver = """
        import pickle
        with open("payloads", "rb") as file:
            simulation, api, stray = [pickle.load(file) for _ in range(3)]
        import farcall
        from support.simulation import EnergyPlusAPI, run
        for user in (api, EnergyPlusAPI()):
            try:
                run(user, stray)
            except farcall.UnpackError as error:
                print("import farcall" in str(error))
        print(simulation.run())
    """
    assert run_script(tmp_path, receiver, env=ENV).stdout == f"True\nTrue\n{expected}\n"


@pytest.mark.parametrize("first", ["farcall", "pyenergyplus.api"])
def test_watching_begins_at_import_in_either_order(tmp_path, first):
    source = f"""
        import sys, {first}
        assert ("farcall" in sys.modules) != ("pyenergyplus" in sys.modules)
        import farcall, pyenergyplus.api
        state = pyenergyplus.api.EnergyPlusAPI().state_manager.new_state()
        print(isinstance(state, int), farcall.loads(farcall.dumps(state)) != state)
    """
    assert run_script(tmp_path, source).stdout == "True True\n"


def test_executor_gives_each_task_a_state_wherever_it_sits(expected):
    simulation = Simulation()
    api, state, temperatures = simulation.api, simulation.state, simulation.temperatures

    def with_state_argument(state):
        run(api, state)
        return temperatures

    with farcall.Executor("local", workers=1) as executor:
        futures = [
            *(executor.submit(simulation.run) for _ in range(2)),
            *(executor.submit(Simulation.run, simulation) for _ in range(2)),
            *(executor.submit(with_state_argument, state) for _ in range(2)),
        ]
        assert [future.result() for future in futures] == [expected] * 6


def test_executor_refuses_an_old_state_as_an_argument_and_a_module_s_state_twice(tmp_path, expected):
    module = """
        from support.simulation import Simulation
        simulation = Simulation()
        def simulate():
            return simulation.run()
    """
    write_script(tmp_path, module, "plant.py")
    source = """
        import plant
        from support.simulation import run
        api, stray = plant.simulation.api, plant.simulation.state
        import farcall

        def use(state):
            run(api, state)

        def failure(call):
            try:
                call()
            except farcall.FarcallError as error:
                return error

        with farcall.Executor("local", workers=1) as executor:
            for call in (
                lambda: executor.submit(use, stray).result(),
                lambda: executor.submit(use, state=stray).result(),
                lambda: list(executor.map(use, [stray])),
                lambda: list(executor.array(use, [stray] * 20).results()),
            ):
                print(type(failure(call)).__name__)
            print(executor.submit(plant.simulate).result())
            print("already run" in str(failure(executor.submit(plant.simulate).result)))
    """
    *refusals, first, second = run_script(tmp_path, source, env=ENV).stdout.splitlines()
    assert len(refusals) == 4 and set(refusals) <= REFUSALS
    assert (first, second) == (str(expected), "True")
