import random

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def seeded_global_generators():
    before = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    yield
    random.setstate(before[0])
    np.random.set_state(before[1])
