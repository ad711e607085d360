"""The settings of the Atari recipe."""

import dataclasses
from typing import Literal, TypeVar

from training._recipes.dqn.settings import CommonSettings
from training._recipes.settings import setting

T = TypeVar("T")

FRAME_SHAPE = (84, 84)
FRAME_STACK = 4


def _common(key: str, default: T) -> T:
    """Give a common setting another default. Its meaning and limits stay."""
    (common,) = (field for field in dataclasses.fields(CommonSettings) if field.name == key)
    return dataclasses.field(default=default, metadata=common.metadata)


@dataclasses.dataclass(frozen=True)
class AtariSettings(CommonSettings):
    env: str = setting("ALE/Pong-v5", "The Gymnasium id of a game of ale-py.", fixed=True)
    goal: float | Literal["auto"] = setting(
        "auto", 'The mean score that ends the run; "auto" sets none.'
    )
    max_env_steps: int = _common("max_env_steps", 10_000_000)
    max_episode_steps: int | Literal["auto"] = setting(
        "auto", "Truncates episodes sooner than the emulator's 27,000 steps.", at_least=1
    )
    epsilon_steps: int = _common("epsilon_steps", 125_000)
    epsilon_final: float = _common("epsilon_final", 0.01)
    capacity: int = _common("capacity", 300_000)
    n_step: int = _common("n_step", 3)
    gamma: float = _common("gamma", 0.99)
    snapshot_interval: float = _common("snapshot_interval", 900.0)
    learning_rate: float = _common("learning_rate", 1e-4)
    batch_size: int = _common("batch_size", 32)
    warmup_steps: int = _common("warmup_steps", 5000)
    steps_per_update: int = _common("steps_per_update", 4)
    target_every: int = _common("target_every", 2000)
    publish_every: int = _common("publish_every", 100)
    updates_per_epoch: int = _common("updates_per_epoch", 10_000)
    eval_episodes: int = _common("eval_episodes", 5)

    alpha: float = setting(
        0.5, "A row is drawn in proportion to its error to this power.", at_least=0, fixed=True
    )
    beta: float = setting(
        0.4, "The importance weights' first exponent; it rises to 1.", at_least=0, at_most=1
    )
    threads: int = setting(1, "The learner's torch threads.", at_least=1, at_most=1024)
