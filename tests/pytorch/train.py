"""Trains an MLP and a batch-norm CNN in PyTorch DDP, and stores the runs for main.rs to repeat.

Each rank runs `train.py FOLDER`; see .ci/pytorch.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 20
BATCH = 8
SIDE = 6
CLASSES = 3
RATE = 0.05
MOMENTUM = 0.9


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.ModuleList([nn.Linear(SIDE * SIDE, 16), nn.Linear(16, 16)])
        self.head = nn.Linear(16, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = images.flatten(1)
        for layer in self.hidden:
            x = layer(x).relu()
        logits: Tensor = self.head(x)
        return logits


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3)])
        self.norms = nn.ModuleList([nn.BatchNorm2d(4), nn.BatchNorm2d(4)])
        self.head = nn.Linear(16, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = images
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x)).relu()
        logits: Tensor = self.head(x.flatten(1))
        return logits


def as_in_burn(model: nn.Module) -> dict[str, list[float]]:
    """The parameters and buffers, under Burn's names and with its layout of linear weights."""
    values = {}
    for path, tensor in model.state_dict().items():
        if path.startswith("norms"):
            path = path.replace("weight", "gamma").replace("bias", "beta")
        if tensor.is_floating_point():
            values[path] = (tensor.T if tensor.dim() == 2 else tensor).flatten().tolist()
    return values


def train(model: nn.Module, file: Path) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    data = torch.Generator().manual_seed(0)
    images = torch.randn(STEPS, ranks, BATCH, 1, SIDE, SIDE, generator=data)
    labels = images.flatten(3)[..., :CLASSES].argmax(-1)

    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=RATE, momentum=MOMENTUM)
    start = as_in_burn(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(ddp(images[step, rank]), labels[step, rank])
        torch.autograd.backward(loss)
        optimizer.step()

    if rank == 0:
        run = {
            "rate": RATE,
            "momentum": MOMENTUM,
            "images": images.flatten(2).tolist(),
            "labels": labels.tolist(),
            "start": start,
            "end": as_in_burn(model),
        }
        file.write_text(json.dumps(run))


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    for name, model in {"mlp": Mlp(), "cnn": Cnn()}.items():
        train(model, Path(sys.argv[1]) / f"{name}-{dist.get_world_size()}.json")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
