"""What every measurement shares: the options, the programs and the work directory."""

import argparse
import json
import mmap
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cluster import Cluster, find_bin
from process import Command, Run, timed

ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Rig:
    walpump: Path
    pg_bin: Path
    work: Path
    scale: float
    checkpoint_seconds: float | None
    warm_gib: int
    keeps_backlogs: bool
    runs: int = 1
    sides: list[str] | None = None
    workloads: list[str] | None = None
    # Goes before each timed command.
    profiler: Command = ()

    def time(self, command: Command) -> Run:
        with warm_memory(self.warm_gib):
            return timed([*self.profiler, *command], self.work)

    def time_walpump(self, command: Command) -> Run:
        report = self.work / "report.json"
        run = self.time([*command, "--report", report])
        run.report = json.loads(report.read_text())
        return run

    def run_command(
        self, source: Cluster, state: Path, sink: str | Path, until: str | None, load: str = "none"
    ) -> Command:
        places: Command = ["--source", source.url, "--state", state, "--pg-bin", self.pg_bin]
        stop = ["--until-lsn", until] if until else []
        return [self.walpump, "run", *places, "--sink", sink, "--initial-load", load, *stop]


def build(profile: str, rustflags: str = "") -> Path:
    flags = {"RUSTFLAGS": f"{os.environ.get('RUSTFLAGS', '')} {rustflags}"} if rustflags else {}
    command: Command = ["cargo", "build", "--locked", "--profile", profile, "--target-dir=target"]
    subprocess.run(command, cwd=ROOT, env=os.environ | flags, check=True)
    return ROOT / "target" / profile / "walpump"


@cache
def build_baseline() -> Path:
    home = ROOT / "perf/baseline"
    command = ["cargo", "build", "--release", "--target-dir=target"]
    subprocess.run(command, cwd=home, check=True)
    return home / "target/release/parse-and-copy"


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """Open to the unprivileged user that servers run as."""
    with tempfile.TemporaryDirectory(prefix="walpump-", dir=parent) as name:
        os.chmod(name, 0o755)
        yield Path(name)


@contextmanager
def warm_memory(gib: int) -> Iterator[None]:
    """Some virtual machines hand large free blocks back to their host, and then pay many times the
    usual price to touch them. Holding a page of each block keeps the rest both free and at hand."""
    block = 256 << 10
    with mmap.mmap(-1, max(gib << 30, block), mmap.MAP_PRIVATE | mmap.MAP_POPULATE) as memory:
        for start in range(0, len(memory), block):
            memory.madvise(mmap.MADV_DONTNEED, start, block - mmap.PAGESIZE)
        yield


def core_list(text: str) -> set[int]:
    spans = [[int(core) for core in span.split("-")] for span in text.split(",")]
    return {core for span in spans for core in range(span[0], span[-1] + 1)}


def add_options(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--scale", type=float, default=1.0, help="times the usual size")
    option("--checkpoint-every", type=float, metavar="SECONDS", help="while a backlog is made")
    option("--cores", type=core_list, metavar="LIST", help="for every process, such as 0,2-3")
    option(
        "--warm",
        type=int,
        default=0,
        metavar="GIB",
        help="touch this much free memory before each timed command, on a virtual machine",
    )
    option(
        "--work",
        type=Path,
        metavar="DIR",
        help="for sources, state and output; backlogs stay there for reuse (default: on tmpfs)",
    )
    option("--pg-bin", type=Path, metavar="DIR", help="PostgreSQL's programs")
    option("--walpump", type=Path, metavar="FILE", help="a binary to use instead of a new build")


@contextmanager
def set_up(args: argparse.Namespace, walpump: Path) -> Iterator[Rig]:
    if args.cores:
        os.sched_setaffinity(0, args.cores)
    with scratch(Path("/dev/shm")) as temporary:
        work = (args.work or temporary).resolve()
        work.mkdir(parents=True, exist_ok=True)
        pg_bin = (args.pg_bin or find_bin()).resolve()
        sizes = args.scale, args.checkpoint_every, args.warm
        yield Rig(walpump.resolve(), pg_bin, work, *sizes, keeps_backlogs=bool(args.work))
