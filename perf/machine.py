"""Describes the hardware and the programs that figures come from."""

import os
import platform
import re
import subprocess
from pathlib import Path

from rig import ROOT, Rig


def said(*command: str | Path) -> str:
    return subprocess.run(command, check=False, capture_output=True, text=True).stdout.strip()


def describe(rig: Rig) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    return {
        "CPU": model[1] if model else platform.machine(),
        "cores": f"{cores} of {os.cpu_count()}",
        "memory": f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.0f} GiB",
        "kept warm": f"{rig.warm_gib} GiB",
        "kernel": platform.release(),
        "file system": said("stat", "--file-system", "--format=%T", rig.work),
        "PostgreSQL": said(rig.pg_bin / "postgres", "--version"),
        "walpump": said(rig.walpump, "--version"),
        "checkout": said("git", "-C", ROOT, "describe", "--always", "--dirty"),
        "scale": f"{rig.scale:g}",
        "checkpoints": f"every {rig.checkpoint_seconds:g} s" if rig.checkpoint_seconds else "none",
    }
