"""Fine-tunes distilgpt2 on 2 ranks with the lm example and with PyTorch DDP, and compares them.

    python benches/compare/gpt2.py target/release/examples/lm

It needs PyTorch and transformers, and downloads the model from Hugging Face. It fails unless the
losses agree to 1e-3 at each step, with `--shard full` too. PyTorch's side runs transformers' GPT-2.
"""

import argparse
import gzip
import importlib
import json
import math
import os
import re
import statistics
import sys
import tempfile
import time
from array import array
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import ROOT, on_this_host, output
from torch.nn.parallel import DistributedDataParallel

MODEL = "distilbert/distilgpt2"
RANKS, STEPS, BATCH, CONTEXT, RATE = 2, 10, 2, 128, 1e-4
# The example holds the last twentieth of them out.
WINDOWS = 100
TOLERANCE = 1e-3
LINE = re.compile(r"step \d+/\d+: loss ([\d.]+), grad norm ([\d.]+), ([\d.]+) items/s")

# By name, so that the type check does not need them installed.
hub = importlib.import_module("huggingface_hub")
transformers = importlib.import_module("transformers")

Step = dict[str, float]


def mix(*values: int) -> int:
    state, mask = 0, 2**64 - 1
    for value in values:
        x = ((state ^ value) + 0x9E3779B97F4A7C15) & mask
        x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & mask
        x = ((x ^ x >> 27) * 0x94D049BB133111EB) & mask
        state = x ^ x >> 31
    return state


def shuffled(place: int, length: int) -> int:
    """The index that burn-ddp's `Sampler` has at `place`, for seed 0 and the first epoch."""
    bits, key = max((length.bit_length() + 1) // 2, 2), mix(0, 0)
    while True:
        for turn in range(8):
            high, low = divmod(place, 1 << bits)
            place = low << bits | (high ^ mix((key + turn) % 2**64, low)) % (1 << bits)
        if place < length:
            return place


def learning_rate(step: int) -> float:
    warm_up = math.ceil(STEPS / 10)
    if step < warm_up:
        return RATE * (step + 1) / warm_up
    return RATE * (0.55 + 0.45 * math.cos(math.pi * (step - warm_up) / (STEPS - warm_up)))


def pytorch_rank(tokens: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    ids = torch.tensor(array("H", tokens.read_bytes()), dtype=torch.long)
    windows = ids.unfold(0, CONTEXT + 1, CONTEXT)[: WINDOWS - WINDOWS // 20]
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    gpt = transformers.GPT2LMHeadModel.from_pretrained(MODEL, use_cache=False, **no_dropout)
    model = DistributedDataParallel(gpt.train())
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.01)
    for step in range(STEPS):
        started, first = time.perf_counter(), (step * RANKS + dist.get_rank()) * BATCH
        batch = windows[[shuffled(first + row, len(windows)) for row in range(BATCH)]]
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        torch.autograd.backward(loss)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = learning_rate(step)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / RANKS
        dist.all_reduce(mean)
        row = {"loss": mean.item(), "norm": norm.item(), "seconds": time.perf_counter() - started}
        if dist.get_rank() == 0:
            print(json.dumps(row))
    dist.destroy_process_group()


def write_tokens(path: Path) -> None:
    text = gzip.decompress((ROOT / "examples/lm/data/moby-dick.txt.gz").read_bytes()).decode()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(text, truncation=True, max_length=WINDOWS * CONTEXT + 1).input_ids
    path.write_bytes(b"".join(token.to_bytes(2, "little") for token in ids))


def ours(program: str, tokens: Path, out: Path, shard: str) -> list[Step]:
    weights = hub.hf_hub_download(MODEL, "model.safetensors")
    flags = dict(ranks=RANKS, steps=STEPS, batch=BATCH, context=CONTEXT, rate=RATE)
    command = [program, f"--init={weights}", f"--tokens={tokens}", f"--out={out}", "--shard", shard]
    command += [f"--{name}={value}" for name, value in flags.items()]
    settings = ["env", "BURN_DDP_LOG_INTERVAL=1ms", "RAYON_NUM_THREADS=1"]
    return [
        {"loss": float(loss), "norm": float(norm), "seconds": RANKS * BATCH / float(rate)}
        for loss, norm, rate in LINE.findall(output(settings + command, 1800))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the lm example, built in release")
    program = parser.parse_args().program
    if "GPT2_TOKENS" in os.environ:
        return pytorch_rank(Path(os.environ["GPT2_TOKENS"]))

    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens")
        write_tokens(tokens)
        burn, sharded = (ours(program, tokens, Path(folder, it), it) for it in ("none", "full"))
        pytorch = on_this_host(["env", f"GPT2_TOKENS={tokens}", sys.executable, __file__, program])
    if not len(burn) == len(sharded) == len(pytorch) == STEPS:
        sys.exit(f"expected {STEPS} steps, but got {len(burn)}, {len(sharded)} and {len(pytorch)}")

    print("| Step | Our loss | PyTorch's | Our gradient norm | PyTorch's |\n|---|---|---|---|---|")
    for step, pair in enumerate(zip(burn, pytorch, strict=True), 1):
        cells = [f"{side[name]:.4f}" for name in ("loss", "norm") for side in pair]
        print(f"| {step} | {' | '.join(cells)} |")
    others = {"--shard full": sharded, f"PyTorch {torch.__version__}": pytorch}
    for name, steps in ({"burn-ddp": burn} | others).items():
        times = [step["seconds"] for step in steps[2:]]
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"{name}: {statistics.median(times):.2f} s a step ({spread})")
    for name, steps in others.items():
        gaps = [abs(a["loss"] - b["loss"]) for a, b in zip(burn, steps, strict=True)]
        print(f"The losses with {name} differ by at most {max(gaps):.5f}.")
        if not all(gap <= TOLERANCE for gap in gaps):
            sys.exit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
