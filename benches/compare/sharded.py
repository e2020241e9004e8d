"""One rank of PyTorch's side of the sharding benchmark, timed and measured as ours is."""

import argparse
import json
import re
import statistics
from pathlib import Path

import torch
import torch.distributed as dist
from pytorch import WARM_UP_STEPS, WIDTH, slowest, timed
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

LAYERS, RATE = 24, 1e-4


def status_bytes(field: str) -> int:
    found = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[0]) << 10


def build(shard: str, layers: int, width: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    model: nn.Module = nn.Sequential()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for index in range(layers):
        layer = nn.Sequential(nn.Linear(width, width), nn.Tanh())
        if shard == "full":
            # At once, so that the whole model never exists.
            fully_shard(layer, mesh=mesh)
        model.add_module(str(index), layer)
    if shard == "full":
        fully_shard(model, mesh=mesh)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if shard == "optimizer":
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=RATE)
    return model, torch.optim.AdamW(model.parameters(), lr=RATE)


def train(shard: str, layers: int, inputs: torch.Tensor, steps: int) -> list[float]:
    model, optimizer = build(shard, layers, inputs.shape[1])

    def step() -> None:
        (model(inputs) - inputs.cos()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return [timed(step) for _ in range(WARM_UP_STEPS + steps)][WARM_UP_STEPS:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shard", choices=["none", "optimizer", "full"], required=True)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    # The first step imports tens of megabytes of Python, which are no part of the model's cost.
    train(args.shard, 4, torch.randn(args.batch, 8), 0)
    inputs, before = torch.randn(args.batch, WIDTH), status_bytes("VmRSS")
    seconds = slowest(statistics.median(train(args.shard, LAYERS, inputs, args.steps)))
    peak = slowest(status_bytes("VmHWM") - before)
    if dist.get_rank() == 0:
        print(json.dumps({"seconds": seconds, "peak_bytes": int(peak), "by": torch.__version__}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
