"""Keeps Ray and vLLM on this machine, for the demo, the tests and the benchmarks.

As a script, it runs a command that way: `python tools/local_ray.py COMMAND...`.
"""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # gives the node the address 127.0.0.1, on Linux too
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def keep_ray_local() -> None:
    """Call it before importing Ray.

    Ray asks the cloud metadata services where it runs unless ~/ray_bootstrap_config.yaml exists.
    That file goes into a temporary home, which leaves the user's own alone.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    home = Path(tempfile.mkdtemp(prefix="rllib-llm-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(LOOPBACK_ONLY, HOME=str(home))


if __name__ == "__main__":
    keep_ray_local()
    command = subprocess.Popen(sys.argv[1:])
    while command.returncode is None:
        try:
            command.wait()
        except KeyboardInterrupt:
            continue  # the command got it too, and may be saving a checkpoint
    sys.exit(command.returncode)
