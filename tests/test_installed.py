"""Both packages, from a wheel and a git URL, with the checkout out of reach. Dependencies are this environment's."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import Distribution, distributions
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement

import fsod_deploy as fd
from tests.serving.support import free_server, needs_triton
from tests.support import ROOT, unavailable

PIP = sys.executable, "-m", "pip"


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


def built(package, folder):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, package)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    return built(source, tmp_path_factory.mktemp("wheel"))


def installed(package, site):
    run(*PIP, "install", "--no-deps", "--no-compile", "--target", site, package)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "fsod_deploy"}
    files = [*(site / "bin").iterdir(), *(site / "fsod_deploy").rglob("*.*")]
    return {path.relative_to(site): path.read_bytes() for path in files if path.suffix != ".pyc"}


def test_a_wheel_and_a_git_url_install_the_same_and_its_demo_is_served(source, wheel, tiny_owl, tiny_dino, tmp_path):
    site = tmp_path / "site"
    from_git = installed(f"git+{source.as_uri()}", tmp_path / "other")
    assert installed(wheel, site) == from_git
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


def dependencies(package, extras=()):
    for wanted in map(Requirement, package.requires or ()):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            found, *_ = *distributions(name=wanted.name), *distributions(name=f"{wanted.name}-gpu")
            yield found
            yield from dependencies(found, wanted.extras)


def new_environment(folder):
    """A link to pip saves the seconds that installing it takes. Returns site-packages."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (site / "pip").symlink_to(Distribution.from_name("pip").locate_file("pip"))
    return site


class Runtime:
    """A virtual environment with the runtime's wheel, and links to only the packages that it declares."""

    def __init__(self, wheel, folder):
        self.wheel, self.folder, site = wheel, folder, new_environment(folder)
        self.install(wheel)
        for package in dependencies(Distribution.at(*site.glob("*.dist-info"))):
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(package.locate_file(name))

    def install(self, wheel):
        self("python", "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", wheel)

    def uninstall(self, name):
        self("python", "-m", "pip", "uninstall", "--yes", name)

    def __call__(self, program, *arguments, status=0):
        command = list(map(str, (self.folder / "bin" / program, *arguments)))
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(command, capture_output=True, text=True, cwd=self.folder, env=environment)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return result.stderr if status else result.stdout


@pytest.fixture(scope="module")
def runtime(source, tmp_path_factory):
    wheel = built(source / "packaging" / "runtime", tmp_path_factory.mktemp("wheel"))
    return Runtime(wheel, tmp_path_factory.mktemp("runtime"))


@pytest.fixture(scope="module")
def task(tiny_run, tmp_path_factory):
    return fd.export(tiny_run, tmp_path_factory.mktemp("exported") / "repo", device="cpu")


def test_the_runtime_is_the_same_from_a_git_url(source, runtime, tmp_path):
    other = built(f"git+{source.as_uri()}#subdirectory=packaging/runtime", tmp_path)
    with ZipFile(other) as first, ZipFile(runtime.wheel) as second:
        assert {one.filename: one.CRC for one in first.filelist} == {one.filename: one.CRC for one in second.filelist}


ASK = """
import importlib.util, json, sys
import fsod_deploy as fd
assert not importlib.util.find_spec("torch")
image, *targets = sys.argv[1:]
assert len(fd.benchmark(targets, requests=1).targets) == len(targets)
print(json.dumps([fd.predict(one, image, threshold=0)[0].detections.scores[:5].tolist() for one in targets]))
"""


def test_the_runtime_answers_as_the_run_does_without_torch(runtime, tiny_run, task, workbench, tmp_path):
    image = workbench.parent / "images" / "test-00.jpg"
    expected = fd.predict(tiny_run, image, threshold=0, device="cpu")[0].detections.scores[:5]
    file = fd.export(tiny_run, tmp_path / "parts.onnx", format="standalone", device="cpu")
    with free_server(task.parent) as server:
        served = f"{server.http_url}/{task.name}", f"{server.grpc_url}/{task.name}"
        answers = json.loads(runtime("python", "-c", ASK, image, task, file, *served))
    assert answers == [pytest.approx(expected, abs=1e-3)] * 4


def test_the_runtime_says_what_it_lacks(runtime, tiny_run, task, workbench, tmp_path):
    image = workbench.parent / "images" / "test-00.jpg"
    for words, wanted in {
        ("finetune", workbench): "needs the full package",
        ("predict", tiny_run.path, image): "export the run there",
        ("predict", task, image, "--draw", tmp_path): "pip install matplotlib",
    }.items():
        assert wanted in runtime("fsod-deploy-runtime", *words, status=1)
    checks = {
        one["name"]: one["ok"] for one in json.loads(runtime("fsod-deploy-runtime", "doctor", "--json"))["checks"]
    }
    assert checks["ONNX Runtime"] and not checks["Extra video"]


def test_either_package_is_uninstalled_without_harm_to_the_other(runtime, wheel, task, workbench):
    runtime.install(wheel)
    assert "finetune" in runtime("fsod-deploy-runtime", "--help")
    runtime.uninstall("fsod-deploy-runtime")
    assert "finetune" in runtime("fsod-deploy", "--help")
    runtime.install(runtime.wheel)
    runtime.uninstall("fsod-deploy")
    assert "found" in runtime("fsod-deploy-runtime", "predict", task, workbench.parent / "images" / "test-00.jpg")


def offer(index, name, version):
    """An empty package, on an index in a folder."""
    (index / name).mkdir(parents=True, exist_ok=True)
    with ZipFile(index / name / f"{name}-{version}-py3-none-any.whl", "w") as file:
        about = f"{name}-{version}.dist-info"
        file.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        file.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr(f"{about}/RECORD", "")
    links = (f'<a href="{path.name}">{path.name}</a>' for path in (index / name).glob("*.whl"))
    (index / name / "index.html").write_text(f"<!DOCTYPE html>{''.join(links)}")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's PyTorch brings CUDA")
def test_the_demo_takes_pytorch_without_cuda_if_there_is_no_gpu(tmp_path):
    for name in ("torch", "torchvision"):
        for index, version in (("own", "100.0"), ("own", "0.1+cpu"), ("second", "99.9+cpu"), ("second", "99.10+cpu")):
            offer(tmp_path / index, name, version)
    folder = tmp_path / "venv"
    site = new_environment(folder)
    (folder / "bin" / "pip").touch(0o755)
    (folder / "bin" / "nvidia-smi").touch(0o755)
    environment = {
        "PATH": os.defpath,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_INDEX_URL": (tmp_path / "own").as_uri(),
        "FSOD_DEPLOY_VENV": str(folder),
    }

    def taken(gpu, second):
        (folder / "bin" / "nvidia-smi").write_text(f"#!/bin/sh\nexit {int(not gpu)}\n")
        script = "set -euo pipefail; source scripts/environment.sh; torch_without_cuda"
        run("bash", "-c", script, cwd=ROOT, env=environment | {"FSOD_DEPLOY_TORCH_INDEX": second.as_uri()})
        return sorted(path.stem for path in site.glob("*.dist-info"))

    assert taken(True, tmp_path / "second") == taken(False, tmp_path / "nowhere") == []
    assert taken(False, tmp_path / "second") == ["torch-99.10+cpu", "torchvision-99.10+cpu"]
