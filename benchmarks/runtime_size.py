"""The size of a new virtual environment that holds fsod-deploy-runtime, pip included."""

import subprocess
import tempfile
import venv
from pathlib import Path

import click
from _common import ROOT, Targets


@click.command(help=__doc__)
def main() -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True, with_pip=True)
        subprocess.run([Path(folder, "bin", "pip"), "install", "--quiet", ROOT / "packaging" / "runtime"], check=True)
        blocks = sum(path.lstat().st_blocks for path in Path(folder).rglob("*"))
    targets.at_most("MB on disk", blocks * 512 / 1e6, 400)
    targets.finish()


if __name__ == "__main__":
    main()
