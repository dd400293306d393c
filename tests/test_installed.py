"""The demo, from a wheel and from a git URL, with the checkout out of reach. Dependencies are this environment's."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.serving.support import needs_triton
from tests.support import ROOT, unavailable


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of what a commit would hold."""
    if not shutil.which("git"):
        unavailable("git is not on PATH")
    folder = tmp_path_factory.mktemp("source")
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", folder
    run(*git, "init")
    run(*git, "--work-tree", ROOT, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--message", "The working tree")
    run(*git, "checkout", ".")
    return folder


def installed(package, site):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "fsod_deploy"}
    files = [*(site / "bin").iterdir(), *(site / "fsod_deploy").rglob("*.*")]
    return {path.relative_to(site): path.read_bytes() for path in files if path.suffix != ".pyc"}


def test_a_wheel_and_a_git_url_install_the_same_and_its_demo_is_served(source, tiny_owl, tiny_dino, tmp_path):
    site = tmp_path / "site"
    from_git = installed(f"git+{source.as_uri()}", tmp_path / "other")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    assert installed(*tmp_path.glob("*.whl"), site) == from_git
    for folder, place in (("fsod_deploy", ""), *((name, name) for name in ("cli", "configs", "model_repository"))):
        for name in run("git", "-C", source / folder, "ls-files").splitlines():
            assert (site / "fsod_deploy" / place / name).is_file()

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import fsod_deploy.cli as cli; print(cli.__file__)", **options).startswith(
        str(site)
    )
    printed = run(site / "bin" / "fsod-deploy", "demo", "--weights", tiny_owl, "--crop-encoder", tiny_dino, **options)
    assert "Done." in printed
    assert (tmp_path / "fsod-demo" / "workbench" / "report.html").is_file()
    needs_triton()
    assert "triton/onnxruntime" in printed
