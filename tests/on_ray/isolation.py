"""Left to its defaults, Ray contacts outside addresses, so tests load it only through this.

Read its source again before changing its pin.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.namespaces import lone_host, require_namespaces

ROOT = Path(__file__).parents[2]
SECONDS = 360
_SETTINGS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_NODE = {
    "include_dashboard": False,
    "resources": {"TPU": 0},
    "num_cpus": 0,
    "object_store_memory": 100 * 2**20,
}
_CONFIG = "ray_bootstrap_config.yaml"  # without it, Ray asks cloud metadata services


def run_isolated(*arguments):
    """Run Python in a network that has only `lo`, and return its output once it has succeeded."""
    require_namespaces()
    # Not under tmp_path, which is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as home, lone_host() as host:
        Path(home, _CONFIG).write_text("provider: {type: local}\n")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "PYTEST_"))}
        with Path(home, "output").open("w+") as output:
            done = subprocess.run(
                ["ip", "netns", "exec", host.namespace, sys.executable, *arguments],
                cwd=ROOT,
                env={**inherited, **_SETTINGS, "HOME": home, "RAY_TMPDIR": home},
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=SECONDS,
            )
            output.seek(0)
            text = output.read()
    assert done.returncode == 0, text
    return text


@contextmanager
def two_nodes(second_ip):
    """Start a cluster that child processes join too, and yield its second node."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through test_ray.py"
    assert os.environ.items() >= _SETTINGS.items()
    assert (Path.home() / _CONFIG).exists()
    import ray
    from ray._private import node, parameter, services

    with ExitStack() as stack:
        # Any other head, that of `ray.cluster_utils` too, reports that statistics are off.
        head = stack.enter_context(ray.init(address="local", **_NODE))
        address = os.environ["RAY_ADDRESS"] = head.address_info["gcs_address"]
        any_port = dict.fromkeys(("node_manager_port", "min_worker_port", "max_worker_port"), 0)
        settings = parameter.RayParams(
            gcs_address=address,
            node_ip_address=second_ip,
            include_log_monitor=False,
            dashboard_agent_listen_port=None,
            **any_port,
            **_NODE,
        )
        second = node.Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
        stack.callback(second.kill_all_processes, check_alive=False, allow_graceful=True, wait=True)
        services.wait_for_node(address, second.plasma_store_socket_name)
        yield second
