#!/usr/bin/env python3
"""Runs burn-ddp, PyTorch and Open MPI in turn, prints the tables and draws the chart.

It needs Debian, micromamba and root, and installs the rest. Leave the machine idle meanwhile.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import chart
import tables
from jobs import HERE, ROOT, Command, Hosts, Rows, on_this_host, run, shell

SIZES = [1 << 10, 64 << 10, 1 << 20, 25 << 20, 256 << 20]
# Short calls vary most from one process to the next.
ROUNDS = [SIZES[:3], SIZES, SIZES[:3]]
LINK_SIZE = 25 << 20
MPIRUN = ["mpirun", "--allow-run-as-root", "-n", "2", "--mca", "pml", "ob1"]


def build(bench: str) -> str:
    """Builds a benchmark, and gives the path of its program."""
    messages = run(["cargo", "bench", "--bench", bench, "--no-run", "--message-format=json"], 3600)
    ours = [message for message in messages if message.get("target", {}).get("name") == bench]
    return str(ours[-1]["executable"])


def over_tcp(interface: str) -> Command:
    """Open MPI's options for TCP on one interface."""
    settings = {"btl": "tcp,self", "btl_tcp_if_include": interface, "oob_tcp_if_include": interface}
    return [word for setting in settings.items() for word in ("--mca", *setting)]


def in_rounds(
    contenders: dict[str, Callable[[str], Rows]], rounds: list[list[int]]
) -> dict[str, Rows]:
    """Lets the contenders take turns at each round's sizes, and gives the median of the rounds."""
    times: dict[str, dict[int, list[float]]] = {name: {} for name in contenders}
    for sizes in rounds:
        for name, contender in contenders.items():
            rows = contender(",".join(map(str, sizes)))
            print(f"{name}: {json.dumps(rows)}", file=sys.stderr)
            for row in rows:
                times[name].setdefault(row["bytes"], []).append(row["seconds"])
    return {
        name: [{"bytes": size, "seconds": median(seconds)} for size, seconds in by_size.items()]
        for name, by_size in times.items()
    }


def measure(folder: Path, is_trial: bool, only: str) -> dict[str, Rows]:
    """Every measurement whose name holds `only`."""
    shell("apt_install openmpi-bin libopenmpi-dev")
    torch = [shell("pytorch_bin") + "/python", str(HERE / "pytorch.py")]
    collectives, training = [build("collectives"), "--json"], [build("training"), "--json"]
    mpi = str(folder / "all_reduce")
    run(["mpicc", "-O2", "-Wall", "-Werror", str(HERE / "all_reduce.c"), "-o", mpi])

    link_size = str(SIZES[2] if is_trial else LINK_SIZE)
    ours, gloo = [*collectives, "--sizes"], [*torch, "--sizes"]
    shared = ["--mca", "btl", "vader,self", "--mca", "oob_tcp_if_include", "lo"]

    contenders: dict[str, Callable[[str], Rows]] = {
        "all-reduce gloo": lambda sizes: on_this_host([*gloo, sizes]),
        "all-reduce mpi tcp": lambda sizes: run([*MPIRUN, *over_tcp("lo"), mpi, sizes]),
        "all-reduce ours tcp": lambda sizes: run([*ours, sizes, "--link", "tcp"]),
        "all-reduce mpi shm": lambda sizes: run([*MPIRUN, *shared, mpi, sizes]),
        "all-reduce ours shm": lambda sizes: run([*ours, sizes, "--link", "shm"]),
    }
    chosen = {name: contender for name, contender in contenders.items() if only in name}
    results = in_rounds(chosen, [SIZES[:2]] if is_trial else ROUNDS)

    def steps(count: int, batch: int = 1024) -> Command:
        return ["--steps", str(1 if is_trial else count), "--batch", str(8 if is_trial else batch)]

    def small(model: str) -> Command:
        return [*training, "--model", model, "--steps", "1" if is_trial else "15", "--paired"]

    def crowd() -> Rows:
        started = time.monotonic()
        run([*ours, "1024", "--calls", "1", "--ranks", "64"])
        return [{"seconds": time.monotonic() - started}]

    sharding = [build("sharding"), "--json", *steps(7, 16)]
    sharded = ["env", "MALLOC_MMAP_THRESHOLD_=65536", torch[0], str(HERE / "sharded.py")]
    shardings: dict[str, Callable[[], Rows]] = {}
    for ranks, mode in product(tables.SHARDING_RANKS, tables.SHARDING_MODES):
        name, flag = f"sharding {ranks} {mode}", f"--shard={mode}"
        shardings[f"{name} ours"] = partial(run, [*sharding, flag, f"--ranks={ranks}"])
        shardings[f"{name} pytorch"] = partial(on_this_host, [*sharded, flag, *steps(7, 16)], ranks)

    with Hosts(folder, "1gbit") as hosts:
        across = [*MPIRUN, *over_tcp("eth0"), *hosts.mpi_options()]
        paired = [*training, *steps(11), "--paired"]
        # The number of rounds, and those who take turns in each.
        plan: list[tuple[int, dict[str, Callable[[], Rows]]]] = [
            (1, {"link gloo": lambda: hosts.on_both([*gloo, link_size])}),
            (1, {"link mpi": lambda: hosts.on_first([*across, mpi, link_size])}),
            (1, {"link ours": lambda: hosts.on_both([*ours, link_size])}),
            (
                5,
                {
                    "training link ours": lambda: hosts.on_both(paired),
                    "training link pytorch": lambda: hosts.on_both([*torch, *steps(11)]),
                },
            ),
            (
                3,
                {
                    "training host ours": lambda: run(paired),
                    "training host pytorch": lambda: on_this_host([*torch, *steps(7)]),
                },
            ),
            (3, {"training link cnn": lambda: hosts.on_both(small("cnn"))}),
            (3, {"training link transformer": lambda: hosts.on_both(small("transformer"))}),
            (1, {"training alone": lambda: run([*training, *steps(151, 32), "--ranks", "1"])}),
            (1, {"memory": lambda: run([*training, *steps(3), "--measure", "memory"])}),
            (5, {"scaling": lambda: run([*training, *steps(11), "--measure", "scaling"])}),
            (3, shardings),
            (1, {"64 processes": crowd}),
        ]
        for rounds, turns in plan:
            for name in [name for name in turns if only in name] * (1 if is_trial else rounds):
                started = time.monotonic()
                rows = turns[name]()
                took = time.monotonic() - started
                print(f"{name} ({took:.0f} s): {json.dumps(rows)}", file=sys.stderr)
                results.setdefault(name, []).extend(rows)
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="default: docs/all-reduce.svg, in a full run")
    parser.add_argument("--only", default="", metavar="TEXT", help="run what has this in its name")
    parser.add_argument("--trial", action="store_true", help="check the set-up on tiny sizes")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = measure(Path(folder), args.trial, args.only)
    print(tables.render(results))
    is_full = not (args.trial or args.only)
    if path := args.chart or (ROOT / "docs/all-reduce.svg" if is_full else None):
        path.write_text(chart.draw(results), encoding="utf-8")


if __name__ == "__main__":
    main()
