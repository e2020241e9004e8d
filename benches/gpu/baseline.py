"""One rank of PyTorch's side of the GPU archive, timed as `speed.rs` times ours."""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

ROUNDS = 5
CALLS = 10
WIDTH = 1024


def medians(device: torch.device, variants: list[Callable[[], None]]) -> list[float]:
    """The slowest rank's median seconds for each variant. The first round does not count."""
    seconds: list[list[float]] = [[] for _ in variants]

    def wait() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()

    for _ in range(1 + ROUNDS):
        for variant, times in zip(variants, seconds, strict=True):
            dist.all_reduce(torch.zeros(1, device=device))
            wait()
            started = time.perf_counter()
            variant()
            wait()
            times.append(time.perf_counter() - started)
    found = torch.tensor([statistics.median(times[1:]) for times in seconds], device=device)
    dist.all_reduce(found, dist.ReduceOp.MAX)
    return [float(value) for value in found]


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def reduce_repeatedly(buffer: torch.Tensor) -> None:
    buffer.fill_(1)
    for _ in range(CALLS):
        dist.all_reduce(buffer)


def all_reduce(device: torch.device, largest: int) -> None:
    for size in (1 << power for power in range(16, 32, 2) if 1 << power <= largest):
        buffer = torch.empty(size // 4, device=device)
        [seconds] = medians(device, [partial(reduce_repeatedly, buffer)])
        if not torch.allclose(buffer, torch.full_like(buffer, dist.get_world_size() ** CALLS)):
            raise RuntimeError("the all-reduce gave wrong values")
        say(f"all_reduce bytes={size} pytorch_us={seconds / CALLS * 1e6:.1f}")


def step(device: torch.device, batch: int, steps: int) -> None:
    layers = (it for _ in range(12) for it in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))
    plain = nn.Sequential(*layers).to(device)
    inputs = torch.randn(batch, WIDTH, device=device)

    def train(model: nn.Module) -> None:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(steps):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

    models = [plain, DistributedDataParallel(copy.deepcopy(plain))]
    alone, ddp = (it / steps * 1e3 for it in medians(device, [partial(train, m) for m in models]))
    overhead = 100 * (ddp / alone - 1)
    say(f"step batch={batch} plain_ms={alone:.3f} ddp_ms={ddp:.3f} overhead={overhead:.1f}%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["all-reduce", "step"])
    parser.add_argument("--largest", type=int, default=64 << 20)
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cpu", action="store_true", help="use Gloo, for a rehearsal")
    args = parser.parse_args()
    device = torch.device("cpu")
    if not args.cpu:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        # Burn multiplies f32 on tensor cores too.
        torch.set_float32_matmul_precision("high")
    dist.init_process_group("gloo" if args.cpu else "nccl")
    say(f"PyTorch {torch.__version__} on {device}")
    if args.part == "all-reduce":
        all_reduce(device, args.largest)
    else:
        step(device, args.batch, args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
