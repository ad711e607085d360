"""What the Makefile runs besides the tests and the benchmarks. None of it is installed."""
