"""One rank of PyTorch's side: Gloo's all-reduce or DDP, timed as our benchmarks time ours."""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WIDTH = 1024
# DDP rebuilds its buckets in the second step.
WARM_UP_STEPS = 2
# Buckets of one layer and of two. A smaller cap gives the same buckets as the first.
TUNED_MEGABYTES = (4, 8)


def slowest(seconds: float) -> float:
    value = torch.tensor([seconds], dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value.item())


def timed(work: Callable[[], object]) -> float:
    dist.barrier()
    dist.barrier()
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    dist.barrier()
    return seconds


def time_all_reduce(buffer: torch.Tensor) -> float:
    buffer.fill_(dist.get_rank() + 1)
    seconds = timed(lambda: dist.all_reduce(buffer))
    expected = sum(range(dist.get_world_size() + 1))
    if not buffer.min() == buffer.max() == expected:
        raise RuntimeError("the all-reduce gave wrong values")
    return seconds


def all_reduce(size: int) -> dict[str, object]:
    buffer = torch.empty(size // 4)
    warm = slowest(min(time_all_reduce(buffer) for _ in range(3)))
    times = [time_all_reduce(buffer) for _ in range(max(7, min(int(0.25 / warm), 1000)))]
    return {"bytes": size, "seconds": slowest(statistics.median(times)), "by": torch.__version__}


def stepper(model: nn.Module, inputs: torch.Tensor) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return lambda: timed(step)


def training(batch: int, steps: int) -> dict[str, object]:
    torch.manual_seed(dist.get_rank())
    mlp = nn.Sequential(*(it for _ in range(12) for it in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))
    wrapped = {"ddp": DistributedDataParallel(copy.deepcopy(mlp))}
    for cap in TUNED_MEGABYTES:
        wrapped[f"tuned_{cap}"] = DistributedDataParallel(
            copy.deepcopy(mlp), bucket_cap_mb=cap, gradient_as_bucket_view=True, static_graph=True
        )
    inputs = torch.randn(batch, WIDTH)
    buffer = torch.empty(sum(parameter.numel() for parameter in mlp.parameters()))
    variants: dict[str, Callable[[], float]] = {
        "local": stepper(mlp, inputs),
        "all_reduce": partial(time_all_reduce, buffer),
    }
    variants |= {name: stepper(model, inputs) for name, model in wrapped.items()}

    # Drift cancels best between neighbours, so the tuned ones get the places beside `local`.
    first_tuned, last_tuned = (f"tuned_{cap}" for cap in TUNED_MEGABYTES)
    names = [first_tuned, "local", last_tuned, "all_reduce", "ddp"]
    times: dict[str, list[float]] = {name: [] for name in names}
    for step in range(WARM_UP_STEPS + steps):
        first = step % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(variants[name]())
    for name, model in wrapped.items():
        own = nn.utils.parameters_to_vector(model.parameters()).detach()
        reference = own.clone()
        dist.broadcast(reference, 0)
        if not torch.equal(own, reference):
            raise RuntimeError(f"the ranks' weights differ after {name}")
    times = {name: seconds[WARM_UP_STEPS:] for name, seconds in times.items()}
    row: dict[str, object] = {name: slowest(statistics.median(times[name])) for name in names}
    for name in wrapped:
        pairs = zip(times[name], times["local"], strict=True)
        row[f"paired {name}"] = statistics.median(slowest(a) - slowest(b) for a, b in pairs)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", metavar="BYTES,...", help="time all-reduce instead of training")
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=11)
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    if args.sizes:
        rows = [all_reduce(int(size)) for size in args.sizes.split(",")]
    else:
        rows = [training(args.batch, args.steps)]
    if dist.get_rank() == 0:
        print(*map(json.dumps, rows), sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
