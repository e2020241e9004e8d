"""Turns the measurements into the Markdown tables of docs/performance.md."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from statistics import median

from jobs import Rows

Results = dict[str, Rows]
Table = Iterator[list[str]]

VARIANTS = ("local", "all_reduce", "no_overlap", "ddp")
SHARDING_RANKS, SHARDING_MODES = (2, 4), ("none", "optimizer", "full")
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


def spread(values: list[float], form: str) -> str:
    """The median of some rounds, and their range."""
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def as_ddp(rounds: Rows, variant: str) -> Rows:
    """PyTorch's rounds, with one of its variants under the names that ours have."""
    return [row | {"ddp": row[variant], "paired": row[f"paired {variant}"]} for row in rounds]


def trainers(results: Results, place: str) -> dict[str, Rows]:
    torch = results[f"training {place} pytorch"]
    caps = [name.removeprefix("tuned_") for name in torch[0] if name.startswith("tuned_")]
    tuned = {f"PyTorch, tuned, {cap} MB": as_ddp(torch, f"tuned_{cap}") for cap in caps}
    return {"burn-ddp": results[f"training {place} ours"], "PyTorch": as_ddp(torch, "ddp")} | tuned


def exposed(row: dict[str, float]) -> float:
    return (row["ddp"] - row["local"]) / row["all_reduce"]


def step_times(rounds: Rows) -> list[str]:
    return [
        f"{median(row[key] for row in rounds) * 1e3:.0f} ms" if key in rounds[0] else ""
        for key in VARIANTS
    ]


def training_on_link(results: Results) -> Table:
    yield ["1 Gbit/s", *(f"`{key}`" for key in VARIANTS), "Exposed", "Paired"]
    models = [it for it in ("cnn", "transformer") if f"training link {it}" in results]
    others = {f"burn-ddp, `{it}`": results[f"training link {it}"] for it in models}
    for name, rounds in (trainers(results, "link") | others).items():
        shares = [list(map(exposed, rounds)), [it["paired"] / it["all_reduce"] for it in rounds]]
        yield [name, *step_times(rounds), *(spread(it, ".0%") for it in shares)]


def training_on_host(results: Results) -> Table:
    yield ["One host", *(f"`{key}`" for key in VARIANTS), "`local` / `ddp`"]
    for name, rounds in trainers(results, "host").items():
        ratios = [row["local"] / row["ddp"] for row in rounds]
        yield [name, *step_times(rounds), spread(ratios, ".3f")]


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
    by_size: dict[tuple[int, int], Rows] = {}
    for row in results["scaling"]:
        by_size.setdefault((row["tensors"], row["parameters"]), []).append(row)
    last_parameters = 0
    last_overheads: list[float] = []
    for (tensors, parameters), rounds in by_size.items():
        overheads = [row["ddp"] - row["local"] for row in rounds]
        growth = ""
        if parameters == 10 * last_parameters:
            growth = spread([a / b for a, b in zip(overheads, last_overheads, strict=True)], ".1f")
        times = map(duration, (median(row["local"] for row in rounds), median(overheads)))
        yield [f"{tensors:,}", f"{parameters:,}", *times, growth]
        last_parameters, last_overheads = parameters, overheads


def sharding(results: Results) -> Table:
    yield ["Ranks", "Shard", "Peak", "PyTorch's", "Ratio", "Step", "PyTorch's", "Ratio"]
    for ranks, mode in product(SHARDING_RANKS, SHARDING_MODES):
        row = [str(ranks), f"`{mode}`"]
        sides = [results[f"sharding {ranks} {mode} {side}"] for side in ("ours", "pytorch")]
        for key, scale, unit in (("peak_bytes", 1e-6, "MB"), ("seconds", 1e3, "ms")):
            row += [f"{median(it[key] for it in side) * scale:.0f} {unit}" for side in sides]
            row.append(spread([a[key] / b[key] for a, b in zip(*sides, strict=True)], ".2f"))
        yield row


def render(results: Results) -> str:
    """Leaves out a table whose measurements were not all made."""
    parts = []
    steps = (training_on_link, training_on_host, costs, scaling, sharding)
    for table in (all_reduce, slow_link, *steps):
        with suppress(KeyError):
            head, *body = table(results)
            rows = [head, ["---"] * len(head), *body]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(parts)
