"""Commands in a network namespace that has only loopback, so that they can reach nothing else."""

import os
import subprocess
import sys

import pytest

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]


def isolated(*command):
    """The process keeps its id, so that it can be killed."""
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    setup = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
    return [*unshare, "sh", "-c", setup, "sh", *map(str, command)]


def require_isolation():
    try:
        subprocess.run(isolated("true"), check=True, capture_output=True)
    except (OSError, AttributeError, subprocess.CalledProcessError) as error:
        if os.environ.get("CI") and sys.platform == "linux":
            raise
        pytest.skip(f"needs unshare and ip: {error}")
