from training._errors import InputError
from training._recipes.actor import Actor
from training._recipes.environment import Environment
from training._recipes.run import Run
from training._recipes.scoreboard import Scoreboard
from training._recipes.settings import Settings, setting

__all__ = ["Actor", "Environment", "InputError", "Run", "Scoreboard", "Settings", "setting"]
