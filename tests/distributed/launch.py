import os
import socket
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist


def launch_job(rank_count, module, *arguments):
    """Run `module` of this package on `rank_count` ranks, with gloo over loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node {rank_count} --master-addr 127.0.0.1"
    target = f"--master-port {port} -m {__package__}.{module}"
    return subprocess.run(
        [sys.executable, *launcher.split(), *target.split(), *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )


def end_job():
    """Exit without interpreter shutdown, during which gloo's threads can abort the process."""
    dist.barrier()
    os._exit(0)
