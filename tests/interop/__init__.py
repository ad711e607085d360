"""Checks against other programs. They need `.venv-peers`, so pytest does not collect them."""
