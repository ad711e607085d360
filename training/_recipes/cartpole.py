"""DQN for Gymnasium environments with vector observations and discrete actions."""

from training._recipes.dqn.recipe import DQNRecipe
from training._recipes.dqn.settings import DQNSettings

RECIPE = DQNRecipe(DQNSettings(), "training._recipes.dqn.vectors:Vectors")
