"""Double dueling DQN. Only `learner` and `model` import torch."""
