"""Benchmarks of this project against its peers. Run `python -m bench --help`."""
