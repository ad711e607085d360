"""Double dueling DQN. Importing `learner` or `model` loads torch; the rest does not."""
