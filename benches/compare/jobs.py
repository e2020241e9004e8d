"""Starts ranks, on this host or on both ends of a slow link, and reads their JSON lines."""

import json
import secrets
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PRELUDE = f"set -e; cd {shlex.quote(str(ROOT))}; . .ci/lib.sh; . .ci/hosts.sh"

Command = list[str]
Rows = list[dict[str, Any]]


def output(command: Command, seconds: int) -> str:
    """What `command` prints. At its deadline, it ends together with its children."""
    limited = ["timeout", "--kill-after=10", str(seconds), *command]
    return subprocess.check_output(limited, cwd=ROOT, stdin=subprocess.DEVNULL, text=True)


def shell(script: str) -> str:
    """Runs `script` with the functions of the CI scripts."""
    return output(["bash", "-c", f"{PRELUDE}; {script}"], 3600).strip()


def run(command: Command, seconds: int = 600) -> Rows:
    lines = output(command, seconds).splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def run_ranks(command: Command, prefixes: list[Command], master: str, interface: str) -> Rows:
    """Runs `command` as one rank behind each prefix, and gives the rows of the first."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = [
        f"WORLD_SIZE={len(prefixes)}",
        f"MASTER_ADDR={master}",
        f"MASTER_PORT={port}",
        f"GLOO_SOCKET_IFNAME={interface}",
        f"BURN_DDP_SECRET={secrets.token_hex()}",
        "OMP_NUM_THREADS=1",
    ]
    ranks = [[*it, "env", *shared, f"RANK={rank}", *command] for rank, it in enumerate(prefixes)]
    with ThreadPoolExecutor() as pool:
        first, *_ = pool.map(run, ranks)
    return first


def on_this_host(command: Command, ranks: int = 2) -> Rows:
    return run_ranks(command, [[]] * ranks, "127.0.0.1", "lo")


class Hosts:
    """Two network namespaces, joined by a link that carries `rate` each way."""

    def __init__(self, folder: Path, rate: str) -> None:
        self.folder, self.rate = folder, rate

    def __enter__(self) -> Self:
        self.state = shell(
            f"trap remove_hosts EXIT; make_hosts {shlex.quote(str(self.folder))}; "
            "for host in node1 node2; do on $host tc qdisc add dev eth0 root "
            f"tbf rate {self.rate} burst 512kb latency 100ms; done; "
            "trap - EXIT; declare -p HOSTS_TAG HOSTS_DIR"
        )
        return self

    def __exit__(self, *_: object) -> None:
        shell(f"{self.state}; remove_hosts")

    def on(self, host: str) -> Command:
        return ["bash", "-c", f'{PRELUDE}; {self.state}; on "$@"', "bash", host]

    def on_first(self, command: Command) -> Rows:
        return run([*self.on("node1"), *command])

    def on_both(self, command: Command) -> Rows:
        return run_ranks(command, [self.on("node1"), self.on("node2")], "10.77.0.1", "eth0")

    def mpi_options(self) -> Command:
        """Lets `mpirun` on the first host reach the second as if by ssh."""
        agent = self.folder / "remote-shell"
        agent.write_text(f'#!/bin/bash\n{PRELUDE}; {self.state}; on "$1" sh -c "${{*:2}}"\n')
        agent.chmod(0o700)
        # Each host would bind its rank to the same core.
        return ["--host", "node1,node2", "--bind-to", "none", "--mca", "plm_rsh_agent", str(agent)]
