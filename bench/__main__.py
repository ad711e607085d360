import sys

from bench import cases
from bench.harness.command import find_cases, main

try:
    sys.exit(main(find_cases(cases)))
except KeyboardInterrupt:
    sys.exit(130)
