"""The settings of the DQN recipe."""

from dataclasses import dataclass
from typing import Literal

from training._errors import InputError
from training._recipes.settings import setting

# What the replay server calls the table and the published weights.
TABLE = "replay"
WEIGHTS = "policy"


@dataclass(frozen=True)
class CommonSettings:
    """What every kind of DQN has. The defaults suit CartPole."""

    env: str = setting(
        "CartPole-v1", 'A Gymnasium id, or "module:id" to import its module first.', fixed=True
    )
    goal: float | Literal["auto"] = setting(
        "auto", 'The mean return that ends the run; "auto" is the env\'s reward_threshold.'
    )
    max_env_steps: int = setting(
        200_000, "The step budget, over all actors, of a run that misses the goal.", at_least=1
    )
    max_episode_steps: int | Literal["auto"] = setting(
        "auto", 'Episodes are truncated here; "auto" is the env\'s limit, or 1000.', at_least=1
    )
    seed: int = setting(0, "Seeds the network, the buffer and the environments.", at_least=0)

    address: str = setting("tcp://127.0.0.1:0", "Where the replay server listens for actors.")
    require_token: bool = setting(
        False, "Refuse to start without a token. A run that has one sets this, for --resume."
    )
    require_tls: bool = setting(
        False, "Refuse to start without --tls-cert. A run that has it sets this, for --resume."
    )
    actors: int = setting(
        2, "Actor processes on this machine; `aionet act` adds more.", at_least=0, at_most=256
    )
    max_pending_rows: int = setting(128, "Rows that an actor may run ahead.", at_least=1)
    epsilon_steps: int = setting(
        2000, "An actor's chance of a random action falls from 1 over this many steps.", at_least=1
    )
    epsilon_final: float = setting(0.05, "Where that chance ends.", at_least=0, at_most=1)

    capacity: int = setting(
        200_000, "Steps that the replay buffer holds.", at_least=1, at_most=10**9
    )
    n_step: int = setting(5, "Rewards summed before bootstrapping.", at_least=1, at_most=10**6)
    gamma: float = setting(0.997, "The discount for each step.", above=0, at_most=1)
    snapshot_interval: float = setting(
        60.0, "Seconds between saves of the buffer, for --resume; 0 for no timer.", at_least=0
    )

    learning_rate: float = setting(2e-3, "Adam's step size.", above=0)
    batch_size: int = setting(128, "Rows in each update.", at_least=1, at_most=10**6)
    warmup_steps: int = setting(512, "Steps gathered before the first update.", at_least=1)
    steps_per_update: int = setting(8, "Environment steps for each update.", at_least=1)
    target_every: int = setting(16, "Updates between copies to the target network.", at_least=1)
    publish_every: int = setting(8, "Updates between new weights for the actors.", at_least=1)

    updates_per_epoch: int = setting(
        64, "Updates between evaluations, checkpoints and rows of lc.csv.", at_least=1
    )
    eval_episodes: int = setting(100, "Fresh episodes that must average the goal.", at_least=1)

    def check(self) -> None:
        """Refuse settings that are each legal, but cannot hold together."""
        for key in ("capacity", "max_env_steps"):
            if (value := getattr(self, key)) < self.warmup_steps:
                raise InputError(
                    f"{key} ({value}) is less than warmup_steps ({self.warmup_steps}), "
                    "so training could never start. Raise the first or lower the second."
                )


@dataclass(frozen=True)
class DQNSettings(CommonSettings):
    reward_scale: float = setting(
        0.1, "Rewards are multiplied by this for learning.", above=0, fixed=True
    )
    hidden: tuple[int, ...] = setting(
        (64, 64), "Widths of the hidden layers.", at_least=1, at_most=16_384, fixed=True
    )
