"""Figures from the outputs of steps."""
