"""Turns the measurements into the Markdown tables of docs/performance.md."""

from collections.abc import Iterator
from contextlib import suppress

from jobs import Rows

Results = dict[str, Rows]
Table = Iterator[list[str]]

CONTENDERS = {
    "gloo": "PyTorch Gloo",
    "mpi tcp": "Open MPI, TCP",
    "ours tcp": "burn-ddp, TCP",
    "mpi shm": "Open MPI, shared memory",
    "ours shm": "burn-ddp, shared memory",
}


def three_digits(value: float) -> float:
    return float(f"{value:.3g}")


def duration(seconds: float) -> str:
    rounded = three_digits(seconds)
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if abs(rounded) >= scale:
            return f"{rounded / scale:g} {unit}"
    return f"{rounded * 1e6:g} µs"


def size(count: int) -> str:
    return f"{count >> 20} MiB" if count >= 1 << 20 else f"{count >> 10} KiB"


def all_reduce(results: Results) -> Table:
    times = {key: [row["seconds"] for row in results[f"all-reduce {key}"]] for key in CONTENDERS}
    yield ["", *(size(row["bytes"]) for row in results["all-reduce gloo"])]
    for key, name in CONTENDERS.items():
        yield [name, *map(duration, times[key])]
    for link, name in (("tcp", "TCP"), ("shm", "Shared memory")):
        for key, rival in (("gloo", "Gloo"), (f"mpi {link}", "Open MPI")):
            pairs = zip(times[key], times[f"ours {link}"], strict=True)
            yield [f"{name}: speed over {rival}", *(f"{three_digits(a / b):g}×" for a, b in pairs)]


def slow_link(results: Results) -> Table:
    rows = [results[f"link {key}"][0] for key in ("ours", "gloo", "mpi")]
    yield ["", "burn-ddp", "PyTorch Gloo", "Open MPI"]
    yield [f"{size(rows[0]['bytes'])} at 1 Gbit/s", *(duration(row["seconds"]) for row in rows)]


def training(results: Results) -> Table:
    yield ["", "`local`", "`all_reduce`", "`no_overlap`", "`ddp`", "Exposed", "`local` / `ddp`"]
    for place, where in (("link", "1 Gbit/s"), ("host", "one host")):
        ours, torch = (results[f"training {place} {who}"][0] for who in ("ours", "pytorch"))
        tuned = min(seconds for name, seconds in torch.items() if name.startswith("tuned"))
        rows = {"burn-ddp": ours, "PyTorch": torch, "PyTorch, tuned": torch | {"ddp": tuned}}
        for name, row in rows.items():
            keys = ("local", "all_reduce", "no_overlap", "ddp")
            exposed = (row["ddp"] - row["local"]) / row["all_reduce"]
            yield [
                f"{name}, {where}",
                *(f"{row[key] * 1e3:.0f} ms" if key in row else "" for key in keys),
                f"{exposed:.0%}" if place == "link" else "",
                f"{row['local'] / row['ddp']:.3f}",
            ]


def costs(results: Results) -> Table:
    alone, memory = results["training alone"][0], results["memory"][0]
    extra, gradients = memory["extra_peak"] / 1e6, memory["gradients"] / 1e6
    yield ["", "Measured"]
    yield ["One rank against plain Burn, at batch 32", f"{alone['ddp'] / alone['local'] - 1:+.1%}"]
    yield ["Extra peak memory", f"{extra:.0f} MB, with {gradients:.0f} MB of gradients"]
    yield ["Growth over 10,000 steps", f"{memory['growth'] / 1e3:.0f} kB"]
    yield ["64 processes, from launch to exit", duration(results["64 processes"][0]["seconds"])]


def scaling(results: Results) -> Table:
    yield ["Tensors", "Parameters", "`local`", "`ddp` − `local`", "Times the row above"]
    last_parameters, last_overhead = 0, 0.0
    for row in results["scaling"]:
        parameters, overhead = row["parameters"], row["ddp"] - row["local"]
        growth = f"{overhead / last_overhead:.1f}" if parameters == 10 * last_parameters else ""
        times = map(duration, (row["local"], overhead))
        yield [f"{row['tensors']:,}", f"{parameters:,}", *times, growth]
        last_parameters, last_overhead = parameters, overhead


def render(results: Results) -> str:
    """Leaves out a table whose measurements were not all made."""
    parts = []
    for table in (all_reduce, slow_link, training, costs, scaling):
        with suppress(KeyError):
            head, *body = table(results)
            rows = [head, ["---"] * len(head), *body]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(parts)
