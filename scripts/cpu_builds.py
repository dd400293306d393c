"""Prints pins for an index's newest CPU builds of torch and torchvision. The status is 1 if none is new enough.

The arguments go to pip. It runs before anything is installed.
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"


def release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def newest(name: str, least: str) -> str:
    command = [sys.executable, "-m", "pip", "index", "versions", name, "--retries=0", "--timeout=10", *sys.argv[1:]]
    listed = subprocess.run(command, capture_output=True, text=True).stdout
    builds = [version for version in re.findall(r"[\d.]+\+cpu\b", listed) if release(version) >= release(least)]
    return f"{name}=={max(builds, key=release)}" if builds else sys.exit(1)


if __name__ == "__main__":
    limits = dict(
        line.partition(">=")[::2] for line in tomllib.loads(PROJECT.read_text("utf-8"))["project"]["dependencies"]
    )
    print(*[newest(name, limits[name]) for name in ("torch", "torchvision")])
