from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from training.sources.selfplay._board import Board

def sensible_moves(boards: Sequence[Board]) -> NDArray[np.bool_]: ...
def search(
    boards: Sequence[Board],
    evaluate: Callable[[NDArray[np.float32]], tuple[ArrayLike, ArrayLike]],
    *,
    simulations: int,
    komi: float,
    move_limit: int,
    noise: ArrayLike | None = None,
) -> NDArray[np.int32]: ...
