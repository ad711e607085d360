"""What is installed: which release this is, and what to say when an extra is missing."""

import importlib.metadata
import shlex

DISTRIBUTION = "aionet-rl"


def missing(extra: str, purpose: str) -> str:
    """Return the message for a `purpose` that needs `extra`, with the command that installs it."""
    return f"{purpose} needs the {extra!r} extra. Run: {_install_command(extra)}"


def _install_command(extra: str) -> str:
    # It names the extra's own packages: this project is not on PyPI, so its name finds nothing.
    try:
        requirements = importlib.metadata.requires(DISTRIBUTION) or []
    except importlib.metadata.PackageNotFoundError:
        return f"pip install '.[{extra}]', in aionet's clone"
    parts = (requirement.partition(";") for requirement in requirements)
    packages = [name.strip() for name, _, marker in parts if f'extra == "{extra}"' in marker]
    return shlex.join(["pip", "install", *packages])


def release() -> str:
    try:
        return importlib.metadata.version(DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:  # a clone that was built, but not installed
        return "unknown"
