"""DQN for Gymnasium environments with vector observations and discrete actions."""

from training._recipes.dqn.recipe import dqn_recipe
from training._recipes.dqn.settings import DQNSettings

RECIPE = dqn_recipe(DQNSettings(), "training._recipes.dqn.vectors:Vectors")
