"""A convolutional DQN with prioritized replay, for the games of ale-py."""

from training._recipes.atari.settings import AtariSettings
from training._recipes.dqn.recipe import DQNRecipe

RECIPE = DQNRecipe(AtariSettings(), "training._recipes.atari.variant:Atari")
