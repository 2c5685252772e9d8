"""What a commit, a DDL and a checkpoint cost with few tables, and with very many."""

import os
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cluster import Cluster
from figures import line
from process import cpu_seconds, started
from rig import Rig, scratch

ROOT = "CREATE TABLE root (id int, v int) PARTITION BY LIST (id)"
TABLE = "CREATE TABLE t{0} (id int, v int)"
PARTITION = "CREATE TABLE t{0} PARTITION OF root FOR VALUES IN ({0})"
# Commits go to this many tables, however many there are.
FEW = 100
CATALOGS = [
    ("tables", TABLE, FEW),
    ("tables", TABLE, 100_000),
    ("partitions", PARTITION, FEW),
    ("partitions", PARTITION, 10_000),
]
TABLES_PER_TRANSACTION = 500
COMMITS, DDLS, CHECKPOINTS = 20_000, 300, 5


@dataclass
class Cost:
    """Of one statement or checkpoint, in microseconds of CPU."""

    walpump_us: float
    shadow_us: float
    # Only where checkpoints are all that happens.
    written_bytes: float | None = None


@dataclass
class Following:
    source: Cluster
    home: Path
    walpump: subprocess.Popen[bytes]
    marks: int = 0

    def wait(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.walpump.poll() is not None:
                raise SystemExit("walpump stopped")
            time.sleep(0.01)

    def checkpoint_bytes(self) -> tuple[int, int]:
        """With the file's inode, which changes when it is replaced."""
        found = (self.home / "state/checkpoint").stat()
        return found.st_ino, found.st_size

    def last_lines(self) -> bytes:
        with suppress(FileNotFoundError), (self.home / "rows.json").open("rb") as rows:
            rows.seek(max(0, rows.seek(0, os.SEEK_END) - 4096))
            return rows.read()
        return b""

    def catch_up(self) -> int:
        """Commits a row, waits for it and for the next checkpoint, and returns that one's bytes."""
        self.marks += 1
        self.source.sql(f"INSERT INTO marks VALUES ('mark {self.marks}.')")
        before = self.checkpoint_bytes()
        self.wait(lambda: f"mark {self.marks}.".encode() in self.last_lines())
        self.wait(lambda: self.checkpoint_bytes() != before)
        inode, size = self.checkpoint_bytes()
        return size - before[1] if inode == before[0] else size

    def cpu(self) -> tuple[float, float]:
        postmaster = (self.home / "state/shadow/postmaster.pid").read_text().split()[0]
        shadow = 0.0
        for pid in Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text().split():
            with suppress(OSError):
                shadow += cpu_seconds(int(pid))
        return cpu_seconds(self.walpump.pid), shadow

    def cost_since(self, before: tuple[float, float], count: int) -> Cost:
        walpump, shadow = self.cpu()
        return Cost((walpump - before[0]) * 1e6 / count, (shadow - before[1]) * 1e6 / count)

    def statements(self, statements: Iterable[str]) -> Cost:
        """Each is a transaction. The checkpoints that follow count too."""
        script, before = [f"{statement};\n" for statement in statements], self.cpu()
        self.source.sql("".join(script))
        self.catch_up()
        self.catch_up()
        return self.cost_since(before, len(script))

    def checkpoints(self) -> Cost:
        """All that a second with one commit costs."""
        before = self.cpu()
        written = sum(self.catch_up() for _ in range(CHECKPOINTS))
        cost = self.cost_since(before, CHECKPOINTS)
        cost.written_bytes = written / CHECKPOINTS
        return cost

    def costs(self, create: str, size: int) -> dict[str, Cost]:
        def each(statement: str) -> Cost:
            return self.statements(statement.format(size + n) for n in range(DDLS))

        inserts = (f"INSERT INTO t{n % FEW} VALUES ({n % FEW})" for n in range(COMMITS))
        return {
            "checkpoint": self.checkpoints(),
            "commit": self.statements(inserts),
            "CREATE TABLE": each(create),
            "ALTER and INSERT": each(
                "BEGIN; ALTER TABLE t{0} ALTER v SET NOT NULL; INSERT INTO t{0} VALUES ({0}, 0); END"
            ),
            "TRUNCATE": each("TRUNCATE t{0}"),
            "RENAME": each("ALTER TABLE t{0} RENAME TO u{0}"),
            "DROP TABLE": each("DROP TABLE u{0}"),
        }


def measure(rig: Rig, create: str, size: int) -> dict[str, object]:
    with scratch(rig.work) as home, Cluster(rig.pg_bin, home / "source").running() as source:
        script = [ROOT]
        for first in range(0, size, TABLES_PER_TRANSACTION):
            numbers = range(first, min(size, first + TABLES_PER_TRANSACTION))
            script += ["BEGIN", *map(create.format, numbers), "COMMIT"]
        # Tables are loaded in the order of their creation, so this one comes last.
        script += ["CREATE TABLE marks AS SELECT 'loaded.' AS mark", "CHECKPOINT"]
        source.sql(";\n".join(script))
        command = rig.run_command(source, home / "state", home / "rows.json", None, "copy")
        begun = time.perf_counter()
        with started(command, subprocess.DEVNULL) as walpump:
            following = Following(source, home, walpump)
            following.wait(lambda: b"loaded." in following.last_lines())
            start = {"seconds": time.perf_counter() - begun, "cpu_seconds": following.cpu()[0]}
            line("first start", "{seconds:.1f} s, {cpu_seconds:.2f} s of CPU".format(**start))
            following.catch_up()
            following.catch_up()
            costs = following.costs(create, size)
            for name, cost in costs.items():
                written = f", {cost.written_bytes:,.0f} bytes" if cost.written_bytes else ""
                line(name, f"{cost.walpump_us:,.0f} us, shadow {cost.shadow_us:,.0f} us{written}")
            begun = time.perf_counter()
            status = [str(rig.walpump), "status", "--state", str(home / "state")]
            subprocess.run(status, stdout=subprocess.DEVNULL, check=False)
            status_seconds = time.perf_counter() - begun
            line("status", f"{status_seconds:.2f} s")
    return {"first start": start, **costs, "status_seconds": status_seconds}


def catalogs(rig: Rig) -> dict[str, object]:
    print("CPU time for each, in walpump and in its shadow. The first start includes the load")
    results: dict[str, object] = {}
    for kind, create, size in CATALOGS:
        scaled = max(FEW, round(size * rig.scale))
        print(name := f"{scaled:,} {kind}", flush=True)
        results[name] = measure(rig, create, scaled)
    return results
