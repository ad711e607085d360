"""Which release of aionet this is."""

import importlib.metadata

from training._extras import DISTRIBUTION


def release() -> str:
    try:
        return importlib.metadata.version(DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:  # a clone that was built, but not installed
        return "unknown"
