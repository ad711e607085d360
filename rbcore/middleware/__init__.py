"""Layers for `DequeBuffer.use`, with DI-engine's names."""

from rbcore.middleware.clone_object import clone_object
from rbcore.middleware.group_sample import group_sample
from rbcore.middleware.padding import padding
from rbcore.middleware.priority import PriorityExperienceReplay
from rbcore.middleware.sample_range_view import sample_range_view
from rbcore.middleware.staleness_check import staleness_check
from rbcore.middleware.use_time_check import use_time_check

__all__ = [
    "PriorityExperienceReplay",
    "clone_object",
    "group_sample",
    "padding",
    "sample_range_view",
    "staleness_check",
    "use_time_check",
]
