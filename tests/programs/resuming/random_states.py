"""However the generators are used, a capture must give their present states."""

import random

import numpy
from paceline._state import randomness

USES = [
    lambda: None,
    random.random,
    lambda: random.gauss(0, 1),
    lambda: random.seed(1),
    numpy.random.rand,
    numpy.random.randn,
    lambda: numpy.random.seed(1),
    lambda: numpy.random.randint(2, size=624),
]
for use in random.Random(0).choices(USES, k=2000):
    use()
    states = randomness.states(randomness.capture())
    assert states["python"] == random.getstate()
    assert all(numpy.array_equal(*it) for it in zip(states["numpy"], numpy.random.get_state()))
assert randomness.capture()["numpy"] is randomness.capture()["numpy"]
assert randomness.capture()["python"] is randomness.capture()["python"]
