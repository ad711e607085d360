from typing import Any

import numpy as np
from numpy.typing import NDArray

def empty_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]: ...
