"""The scenario that times single commits on their way to a reader."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

import clickhouse
from cluster import Cluster
from figures import line, spread
from process import Command, quietly, started
from rig import Rig, scratch

# Every format passes this text through unchanged. The time is taken just before the commit.
BEAT = """INSERT INTO beats (sent)
    VALUES ('<' || CAST(extract(epoch FROM clock_timestamp()) * 1e6 AS bigint) || '>');"""
STAMP = re.compile(rb"<(\d{16})>")
SECONDS = 10
WARM_UP_SECONDS = 1
POLL_SECONDS = 0.002


@dataclass
class Delays:
    commits: int
    median_ms: float
    p99_ms: float


@dataclass
class Beats:
    rig: Rig
    source: Cluster
    script: Path

    def measure(self, rate: int, receive: Callable[[], bytes]) -> Delays:
        """`receive` waits for more bytes. They are stamped before they are parsed."""
        self.source.sql(BEAT)
        while not STAMP.search(receive()):
            pass
        count = round(rate * (WARM_UP_SECONDS + max(1, SECONDS * self.rig.scale)))
        pace: Command = ["-n", "-M", "prepared", "-R", str(rate), "-t", str(count)]
        command = [self.source.bin / "pgbench", *pace, "-f", self.script, self.source.url]
        arrivals: list[tuple[int, int]] = []
        with started(command, subprocess.DEVNULL) as pgbench:
            rest = b""
            while len(arrivals) < count:
                data = rest + receive()
                now_us = time.time_ns() // 1000
                *stamps, rest = STAMP.split(data)
                arrivals += ((now_us, int(sent)) for sent in stamps[1::2])
            pgbench.wait()
        delays = [(now - sent) / 1000 for now, sent in arrivals[rate * WARM_UP_SECONDS :]]
        return Delays(len(delays), median(delays), quantiles(delays, n=100, method="inclusive")[98])

    def through_pipe(self, command: Command) -> Delays:
        with started(command, subprocess.PIPE) as child:

            def receive() -> bytes:
                if child.stdout and (data := os.read(child.stdout.fileno(), 1 << 16)):
                    return data
                raise SystemExit(f"{command[0]} stopped early")

            return self.measure(1000, receive)

    def walpump(self, state: Path, sink: str) -> Command:
        quietly(self.rig.run_command(self.source, state, sink, "current"))
        return self.rig.run_command(self.source, state, sink, None)

    def json(self, state: Path) -> Delays:
        return self.through_pipe(self.walpump(state, "-"))

    def recvlogical(self, _: Path) -> Delays:
        self.source.sql("SELECT pg_create_logical_replication_slot('peer', 'pgoutput')")
        return self.through_pipe(self.source.recvlogical("peer"))

    def visible(self, state: Path) -> Delays:
        """An upper bound, as it includes the query that first sees the row."""
        with (
            clickhouse.serving(self.rig.work) as server,
            server.database("live") as sink,
            started(self.walpump(state, sink), subprocess.DEVNULL) as walpump,
        ):
            last = ""

            def receive() -> bytes:
                nonlocal last
                while walpump.poll() is None:
                    time.sleep(POLL_SECONDS)
                    if not last and server.sql("EXISTS live.beats") == "0":
                        continue
                    query = f"SELECT DISTINCT sent FROM live.beats WHERE sent > '{last}'"
                    if stamps := server.sql(query):
                        last = max(stamps.split())
                        return stamps.encode()
                raise SystemExit("walpump stopped early")

            return self.measure(20, receive)


SIDES = {
    "JSON line, 1,000 commits/s": Beats.json,
    "pg_recvlogical, 1,000 commits/s": Beats.recvlogical,
    "visible in ClickHouse, 20 commits/s": Beats.visible,
}


def latency(rig: Rig) -> dict[str, list[Delays]]:
    results: dict[str, list[Delays]] = {name: [] for name in SIDES}
    with scratch(rig.work) as home, Cluster(rig.pg_bin, home / "source").running() as source:
        source.sql("""
            CREATE TABLE beats (id bigserial PRIMARY KEY, sent text NOT NULL);
            CREATE PUBLICATION everything FOR ALL TABLES""")
        beats = Beats(rig, source, home / "beat.sql")
        beats.script.write_text(BEAT)
        for _ in range(rig.runs):
            for name, side in SIDES.items():
                with scratch(rig.work) as out:
                    results[name].append(side(beats, out / "state"))
                source.drop_slots()
    for name, runs in results.items():
        print(name)
        line("median ms", spread((run.median_ms for run in runs), 2))
        line("p99 ms", spread((run.p99_ms for run in runs), 2))
    return results
