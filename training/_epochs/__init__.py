"""The runner: steps, passes and epochs."""
