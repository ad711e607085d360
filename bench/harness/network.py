"""A network namespace for each contender, so that all use the same congestion control.

aionet switches its loopback sockets to Reno, and most peers have no way to. Where the default is
BBR, which paces even on loopback, that alone would decide the cases with large messages.
"""

import os
import subprocess
from functools import cache

# The setting belongs to the namespace, and the script runs only once `unshare` has made one.
_SCRIPT = 'ip link set lo up && echo reno > /proc/sys/net/ipv4/tcp_congestion_control && exec "$@"'
_AS_ROOT = ["--map-root-user"] if os.geteuid() else []
PREFIX = ["unshare", "--net", *_AS_ROOT, "sh", "-c", _SCRIPT, "sh"]


@cache
def obstacle() -> str | None:
    """Return why a command cannot run under `PREFIX` here, or `None` if it can."""
    try:
        trial = subprocess.run([*PREFIX, "true"], capture_output=True, text=True, check=False)
    except OSError as error:
        cause = str(error)
    else:
        if trial.returncode == 0:
            return None
        cause = " ".join(trial.stderr.split())
    return f"cannot set up a network namespace ({cause})"
