"""Runs `noria batch` on a Ray cluster of two nodes. It needs a network namespace to itself."""

import os
import subprocess
import sys

import psutil

if __name__ == "__main__":
    assert list(psutil.net_if_addrs()) == ["lo"]
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    from ray.cluster_utils import Cluster

    cluster, node = Cluster(), {"num_cpus": 1, "object_store_memory": 2**27}
    try:
        cluster.add_node(**node, include_dashboard=False)
        cluster.add_node(**node)
        command = [sys.executable, "-m", "noria", "batch", *sys.argv[1:], "--json"]
        subprocess.run([*command, "--ray", cluster.address], check=True)
    finally:
        cluster.shutdown()
