"""What `aionet config go` prints."""

from dataclasses import dataclass
from typing import Literal

from training._recipes.settings import setting

SELF_PLAY_SIZE = 5
_SELF_PLAY_GOAL = 0.95


@dataclass(frozen=True)
class GoSettings:
    records: str = setting(
        "", "A folder or file of SGF games to train on. Empty: self-play.", fixed=True
    )
    board_size: int | Literal["auto"] = setting(
        "auto",
        'The lines of the board. "auto": 5, or the size of the first record.',
        fixed=True,
        at_least=2,
        at_most=25,
    )
    komi: float = setting(7.5, "What white adds to its area.", fixed=True)
    goal: float | Literal["auto", "none"] = setting(
        "auto",
        'The share of games to win. "auto": 0.95 in self-play, and "none" with records.',
        at_least=0,
        at_most=1,
    )
    margin: float = setting(
        0.03, "Training stops once an evaluation beats the goal by this much.", at_least=0
    )
    eval_games: int = setting(
        400, "The games behind each win rate of the result.", at_least=1, at_most=1_000_000
    )
    max_seconds: float = setting(270.0, "This command trains for at most so long.", above=0)
    iterations: int = setting(200, "The run ends after this many, which are epochs.", at_least=1)
    workers: int = setting(2, "The processes that play.", at_least=1, at_most=1024)
    parallel_games: int = setting(
        64, "The games that a worker searches at once.", at_least=1, at_most=4096
    )
    simulations: int = setting(32, "The search's steps for each move.", at_least=1, at_most=100_000)
    moves_per_iter: int = setting(4096, "The moves of self-play in one iteration.", at_least=1)
    max_iters: int = setting(8, "The last iterations, whose games are trained on.", at_least=1)
    batches: int = setting(96, "The training steps of one iteration.", at_least=1)
    batch_size: int = setting(256, "The positions of one step.", at_least=1)
    learning_rate: float = setting(2e-3, "Adam's step size.", fixed=True, above=0)
    layers: int = setting(3, "The network's 3x3 convolutions.", fixed=True, at_least=1, at_most=64)
    channels: int = setting(32, "The width of each.", fixed=True, at_least=1, at_most=1024)
    seed: int = setting(0, "Seeds the first weights, and all games.", fixed=True, at_least=0)

    @property
    def size(self) -> int:
        return SELF_PLAY_SIZE if self.board_size == "auto" else self.board_size

    @property
    def wanted_rate(self) -> float | None:
        if self.goal == "auto":
            return None if self.records else _SELF_PLAY_GOAL
        return None if self.goal == "none" else self.goal
