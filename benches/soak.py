"""Trains 4 ranks through kills, rejoins and whole-job restarts, and compares with a calm run.

    cargo build --release --example train && python3 benches/soak.py

It needs Linux and nothing but Python. With --shard it runs the lm example instead. Flags that it
does not know, such as --hook, go to the example. docs/recovery.md explains the figures.
"""

import argparse
import itertools
import os
import queue
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

RANKS = 4
MINIMUM = 2
DEADLINE = 120.0
"""Seconds without the awaited news that count as a hang."""

NOTICED = re.compile(r"\[(\d+)\].*regrouping, because (.*)")
GOES_ON = re.compile(r".*training goes on at step \d+ in a group of (\d+), after ([\d.]+) s")
RESULT = re.compile(r"rank \d+/(\d+) (?:accuracy|step=\d+ loss)=([\d.]+) weights=(\w+)")


class Job:
    """An example, which starts its own ranks and restarts those that die."""

    def __init__(self, command: list[str], folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        self.lines: queue.Queue[tuple[float, str] | None] = queue.Queue()
        with (folder / "stdout").open("w") as stdout:
            self.launcher = subprocess.Popen(
                [*command, "--out", str(folder)],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=subprocess.PIPE,
                text=True,
            )
        threading.Thread(target=self.read_errors, daemon=True).start()

    def read_errors(self) -> None:
        with (self.folder / "stderr").open("w", buffering=1) as copy:
            for line in self.launcher.stderr or []:
                self.lines.put((time.monotonic(), line))
                copy.write(line)
        self.lines.put(None)

    def next_line(self) -> tuple[float, str]:
        try:
            line = self.lines.get(timeout=DEADLINE)
        except queue.Empty:
            sys.exit("the job hangs")
        return line or sys.exit("the job ended before the last kill: it failed, or is too short")

    def pids(self) -> dict[int, int]:
        """The launcher's children, by the rank that each was started as."""
        program = os.readlink(f"/proc/{self.launcher.pid}/exe")
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            try:
                parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
                if parent == self.launcher.pid and os.readlink(process / "exe") == program:
                    rank = re.search(rb"(?:^|\0)RANK=(\d+)", (process / "environ").read_bytes())
                    if rank:
                        found[int(rank[1])] = int(process.name)
            except OSError:
                continue
        return found

    def checkpoints(self) -> set[tuple[str, int]]:
        """The manifests' names and inodes. A name is used again after a restart."""
        return {
            (entry.name, entry.inode())
            for entry in os.scandir(self.folder / "checkpoint")
            if entry.name.endswith(".msgpack")
        }

    def await_training(self) -> None:
        deadline = time.monotonic() + DEADLINE
        while not any(self.folder.glob("checkpoint/*.msgpack")):
            if time.monotonic() > deadline or self.launcher.poll() is not None:
                sys.exit("the job did not start")
            time.sleep(0.05)

    def result(self) -> tuple[float, str]:
        """The accuracy or the loss, and the digest, which all ranks must share."""
        status = self.launcher.wait(timeout=30 * DEADLINE)
        results = RESULT.findall((self.folder / "stdout").read_text())
        if status != 0 or len(results) != RANKS or len(set(results)) != 1:
            sys.exit(f"the job ended with status {status} and the results {results}")
        return float(results[0][1]), results[0][2]

    def check_files(self, is_sharded: bool) -> None:
        """No restart may have begun from nothing, or have left a stray file."""
        errors = (self.folder / "stderr").read_text()
        # A kill can leave a sharded checkpoint that lacks a shard, which is then set aside.
        signs = "starts from the beginning" + ("" if is_sharded else "|does not go on from")
        if found := re.search(f".*({signs}).*", errors):
            sys.exit(found[0])
        names = {name[len("ddp-") : -len(".msgpack")] for name, _ in self.checkpoints()}
        files = set(os.listdir(self.folder / "checkpoint")) - {"ddp-run", "ddp-lock"}
        strays = [file for file in files if Path(file).stem.partition("-")[2] not in names]
        if is_sharded:
            strays = [it for it in strays if not re.fullmatch(r"shards|ddp-id|earlier-\d+", it)]
            shards = os.listdir(self.folder / "checkpoint/shards")
            strays += shards if len(shards) > 2 * RANKS * len(names) else []
        if strays or len(names) > 3:
            sys.exit(f"the job left the checkpoints {names} and the stray files {strays}")


@contextmanager
def running(command: list[str], folder: Path) -> Iterator[Job]:
    job = Job(command, folder)
    try:
        yield job
    except BaseException:
        print(*(folder / "stderr").read_text().splitlines()[-30:], sep="\n", file=sys.stderr)
        raise
    finally:
        job.launcher.kill()  # its ranks do not outlive it
        job.launcher.wait()


@dataclass
class Tally:
    kills: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, list[float]] = field(default_factory=dict)

    def time(self, what: str, seconds: float) -> None:
        self.seconds.setdefault(what, []).append(seconds)


def strike(job: Job, first: int, may_kill_two: bool, rng: random.Random, tally: Tally) -> int:
    """Kills a rank or two and waits until all are back. Takes and returns who is rank 0."""
    pids = job.pids()
    victim, other = rng.sample(sorted(pids), 2)
    kind = rng.choices(["plain", "held", "double"], [6, 3, 1 if may_kill_two else 0])[0]
    if kind == "held":
        # While one rank stands still, the others enter a collective and cannot finish it.
        os.kill(pids[other], signal.SIGSTOP)
        time.sleep(0.15)
        tally.kills["held inside a collective"] += 1
    killed_at = time.monotonic()
    os.kill(pids[victim], signal.SIGKILL)
    if kind == "held":
        os.kill(pids[other], signal.SIGCONT)
    victims = {victim}

    noticed: dict[int, float] = {}
    causes, resumed_at = "", None
    while True:
        at, line = job.next_line()
        if "every copy of" in line:
            tally.kills["in all"] += len(victims)
            tally.kills["that lost both copies of a share"] += len(victims)
            return await_restart(job, pids, killed_at, tally)
        if notice := NOTICED.match(line):
            noticed.setdefault(int(notice[1]), at)
            causes += notice[2]
            if kind == "double" and len(victims) == 1:
                os.kill(pids[other], signal.SIGKILL)
                victims.add(other)
                tally.kills["during the recovery from another"] += 1
        elif goes_on := GOES_ON.match(line):
            resumed_at = resumed_at or at
            if int(goes_on[1]) == RANKS:
                break

    tally.kills["in all"] += len(victims)
    tally.kills["of rank 0"] += first in victims
    tally.kills["that broke a gradient all-reduce"] += "bucket" in causes or "gradient of" in causes
    tally.time("Kill to the last survivor's error", max(noticed.values()) - killed_at)
    tally.time("First error to training again", (resumed_at or at) - min(noticed.values()))
    tally.time("Kill to training on 4 ranks again", at - killed_at)
    return int(line[1 : line.index("]")])  # only rank 0 says that training goes on


def restart_all(job: Job, rng: random.Random, tally: Tally) -> int:
    """Leaves too few ranks, or none, and waits until a new group has saved. Returns its rank 0."""
    pids = job.pids()
    victims = rng.sample(sorted(pids), rng.randint(RANKS - MINIMUM + 1, RANKS))
    # Stopped first, or the survivors of the first kill could take in its replacement.
    for rank in victims:
        os.kill(pids[rank], signal.SIGSTOP)
    killed_at = time.monotonic()
    for rank in victims:
        os.kill(pids[rank], signal.SIGKILL)
    tally.kills["in all"] += len(victims)
    tally.kills["that restarted the whole job"] += len(victims)
    return await_restart(job, pids, killed_at, tally)


def await_restart(job: Job, pids: dict[int, int], killed_at: float, tally: Tally) -> int:
    """Waits until none of `pids` is left and a new group has saved. Returns its rank 0."""

    def wait(what: str, has_happened: Callable[[], bool]) -> None:
        while not has_happened():
            if time.monotonic() > killed_at + DEADLINE or job.launcher.poll() is not None:
                sys.exit(f"the job hangs or has ended, and never {what}")
            time.sleep(0.005)

    wait("restarted", lambda: len(set(job.pids().values()) - set(pids.values())) == RANKS)
    before = job.checkpoints()
    wait("saved again", lambda: bool(job.checkpoints() - before))
    tally.time("Whole-job restart to the next checkpoint", time.monotonic() - killed_at)
    while not job.lines.empty():
        job.next_line()
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", default="target/release/examples/train")
    parser.add_argument("--lm", default="target/release/examples/lm")
    parser.add_argument("--shard", choices=["optimizer", "full"])
    parser.add_argument("--steps", type=int, default=600, help="of lm")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args, more_flags = parser.parse_known_args()
    flags = {"ranks": RANKS, "min-ranks": MINIMUM, "max-restarts": 2 * args.kills}
    flags |= {"seed": args.seed, "checkpoint-every": 5}
    flags |= {"shard": args.shard, "steps": args.steps} if args.shard else {"epochs": args.epochs}
    program = args.lm if args.shard else args.train
    command = [program, *(f"--{name}={value}" for name, value in flags.items()), *more_flags]
    rng, tally = random.Random(args.seed), Tally()

    with tempfile.TemporaryDirectory() as folder:
        with running(command, Path(folder, "disturbed")) as job:
            job.await_training()
            first, strikes = 0, itertools.count(1)
            while (left := args.kills - tally.kills["in all"]) > 0:
                time.sleep(rng.uniform(0.05, 0.25))
                if left >= RANKS and next(strikes) % 10 == 0:
                    first = restart_all(job, rng, tally)
                else:
                    first = strike(job, first, left > 1, rng, tally)
            newest = max(job.checkpoints(), key=lambda it: int(re.sub(r"\D", "", it[0])))[0]
            figure, digest = job.result()
            job.check_files(bool(args.shard))
        with running(command, Path(folder, "undisturbed")) as job:
            expected, _ = job.result()

    for kind, count in sorted(tally.kills.items(), key=lambda item: -item[1]):
        print(f"Kills {kind}: {count}")
    print(f"The last came at the checkpoint {Path(newest).stem.removeprefix('ddp-')}")
    for what, times in tally.seconds.items():
        median, worst = 1000 * statistics.median(times), 1000 * max(times)
        print(f"{what}, {len(times)} times: median {median:.0f} ms, worst {worst:.0f} ms")
    print(f"All {RANKS} ranks ended with the weights {digest}")
    if args.shard:
        print(f"Loss {figure:.4f}, and undisturbed {expected:.4f}")
        if abs(figure / expected - 1) > 0.02:
            sys.exit("the losses are more than 2% apart")
    else:
        print(f"Accuracy {figure:.1%}, and undisturbed {expected:.1%}")
        if round(abs(figure - expected), 4) > 0.01:
            sys.exit("the accuracies are more than one point apart")


if __name__ == "__main__":
    main()
