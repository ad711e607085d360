"""Rollouts from a generator, through a queue, to a learner."""
