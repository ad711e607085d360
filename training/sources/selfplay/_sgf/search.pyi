import numpy as np
from numpy.typing import NDArray

def parse_visits(
    texts: list[bytes], size: int
) -> tuple[NDArray[np.int64], NDArray[np.int16], NDArray[np.float32]]: ...
def parse_reals(texts: list[bytes]) -> NDArray[np.float32]: ...
