"""Loaders for `training.EpochRunner`."""
