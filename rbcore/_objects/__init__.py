"""The parts of `DequeBuffer`, which holds arbitrary Python objects."""
