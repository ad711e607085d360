"""Weights from a learner into the models of its actors."""
