import random

import pytest

import farcall
from farcall.packing.parts import pack

np = pytest.importorskip("numpy")


def test_what_belongs_to_the_process_is_not_noted():
    parts = random.random, random.SystemRandom(), np.random.normal, np.random.get_bit_generator()
    assert pack(parts).generators == ()
    assert farcall.loads(farcall.dumps(parts[-1])) is np.random.get_bit_generator()
    assert farcall.loads(farcall.dumps(random.random)).__self__ is random.random.__self__


@pytest.mark.large
def test_the_default_generator_of_torch_stays_the_workers_own():
    torch = pytest.importorskip("torch")
    assert farcall.loads(farcall.dumps(torch.default_generator)) is torch.default_generator
