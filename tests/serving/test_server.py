import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fsod_deploy.errors import FsodError
from fsod_deploy.runtime.hardware import find_gpu
from fsod_deploy.serving.client.detector import TritonDetector
from fsod_deploy.serving.server import triton
from fsod_deploy.serving.server.installation import TritonUnavailable
from fsod_deploy.serving.server.supervisor import MOST_DEATHS
from fsod_deploy.serving.server.triton import Server
from tests.export.toy import encode, export_toy, halves, snapshot
from tests.serving.support import OTHER_TASK, eventually, free_server, needs_triton, put_triton_on_path


@pytest.fixture
def one_task(tmp_path):
    export_toy(tmp_path / "repo")
    return tmp_path / "repo"


@pytest.fixture
def serve(one_task):
    """The real command, from an environment that is not activated. Yields the process and what it printed."""
    needs_triton()
    ports = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]
    command = [sys.executable, "-m", "fsod_deploy.cli", "serve", one_task, "--device=cpu", *ports]
    path = [entry for entry in os.get_exec_path() if entry != str(Path(sys.executable).parent)]
    environment = os.environ | {"PATH": os.pathsep.join(path), "TMPDIR": str(one_task.parent)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        printed = ""
        while "curl" not in printed and (line := process.stdout.readline()):
            printed += line
        yield process, printed
        process.terminate()


def left_behind(processes):
    _, alive = psutil.wait_procs(processes, timeout=0)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def shared_memory(processes):
    return {Path(part.path) for each in processes for part in each.memory_maps() if part.path.startswith("/dev/shm/")}


def test_the_server_says_what_it_serves(server):
    assert (server.tasks, server.device) == (("toy", OTHER_TASK), "cpu")
    assert re.fullmatch(r"grpc://127\.0\.0\.1:\d+", server.grpc_url)


@pytest.mark.parametrize(("stop", "idle_clients"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_serve_prints_a_working_example_and_stops_cleanly(serve, one_task, tmp_path, stop, idle_clients):
    process, printed = serve
    assert "on cpu" in printed
    (tmp_path / "photo.jpg").write_bytes(encode(halves(height=2000, width=3000), "JPEG") + bytes(200_000))
    if shutil.which("curl"):
        example = subprocess.run(printed.splitlines()[-1], shell=True, cwd=tmp_path, capture_output=True, check=True)
        assert len(json.loads(example.stdout)["detections"]) == 2

    clients = [TritonDetector(re.search(rf"{scheme}://[\d.:]+", printed)[0]) for scheme in ("http", "grpc")]
    for client in clients:
        assert len(client.predict(tmp_path / "photo.jpg")) == 2
        if not idle_clients:
            client.close()
    children = psutil.Process(process.pid).children(recursive=True)
    regions = shared_memory(children)
    assert regions

    process.send_signal(stop)
    assert process.wait(60) == 0
    assert not left_behind(children)
    assert not any(region.exists() for region in regions)
    assert {path.name for path in tmp_path.iterdir()} == {"repo", "photo.jpg"}
    for client in clients:
        client.close()


def triton_of(process):
    return next((each for each in psutil.Process(process.pid).children() if each.name() == "tritonserver"), None)


def test_serve_fails_if_triton_keeps_dying(serve):
    process, _ = serve
    regions, killed = shared_memory([triton_of(process)]), set()
    while process.poll() is None:
        with suppress(psutil.Error):
            if current := triton_of(process):
                current.kill()
                killed.add(current.pid)
        time.sleep(0.05)
    assert (process.returncode, len(killed)) == (1, MOST_DEATHS)
    assert regions
    assert not any(region.exists() for region in regions)


def test_nothing_stays_after_serve_is_killed_with_an_idle_client(serve, tmp_path):
    process, printed = serve
    with TritonDetector(re.search(r"http://[\d.:]+", printed)[0]) as client:
        client.predict(halves())
        children = psutil.Process(process.pid).children(recursive=True)
        regions = shared_memory(children)
        process.kill()
        assert eventually(lambda: not left_behind(children))
    assert regions
    assert not any(region.exists() for region in regions)
    assert [path.name for path in tmp_path.iterdir()] == ["repo"]


def test_a_tritonserver_on_path_loads_the_repository_as_it_is_without_fsod_deploy(repository, tmp_path, monkeypatch):
    """The nearest thing to NVIDIA's container: the whole folder, and Python steps that have only their own copies."""
    copy = shutil.copytree(repository, tmp_path / "copy")
    for step in copy.glob("p*process-*/1/model.py"):
        check = "\nfor name, module in list(sys.modules.items()):\n"
        check += f"    assert not name.startswith('fsod_deploy') or module.__file__.startswith({str(copy)!r}), module\n"
        step.write_text(step.read_text() + check)
    put_triton_on_path(tmp_path, monkeypatch, copy)
    with free_server(repository) as server, TritonDetector(f"{server.grpc_url}/toy") as client:
        assert client.predict(halves())[0].label == "red"


def test_a_model_that_does_not_load_is_explained_and_the_repository_is_not_written_to(one_task):
    (graph,) = one_task.glob("head-*/1/model.onnx")
    graph.write_bytes(b"damaged")
    before = snapshot(one_task)
    with pytest.raises(FsodError, match=f"cannot load {re.escape(str(graph))}") as failure, free_server(one_task):
        pass
    assert len(str(failure.value).splitlines()) == 2
    assert snapshot(one_task) == before


def test_start_up_has_a_deadline(one_task):
    with pytest.raises(FsodError, match="not ready after 0 s"), free_server(one_task, start_timeout=0):
        pass


def test_what_cannot_work_is_refused_before_the_start(one_task, tmp_path):
    def refusal(repository=one_task, **options):
        with pytest.raises(FsodError) as failure, free_server(repository, **options):
            pass
        return str(failure.value)

    assert "fsod-deploy export" in refusal(tmp_path / "absent")
    assert "fsod-deploy export" in refusal(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert re.match(f"Port {port} is in use.*--grpc-port", refusal(grpc_port=port))
    assert "given twice" in refusal(http_port=port, metrics_port=port)
    if not find_gpu():
        assert "no CUDA device" in refusal(device="cuda")
    shutil.rmtree(next(one_task.glob("trunk-*")))
    assert re.match("The task toy lacks .*trunk-", refusal())


@pytest.mark.parametrize(("visible", "expected"), [("", "1"), ("4,GPU-ab,2", "GPU-ab")])
def test_triton_sees_only_the_gpu_that_is_named(one_task, monkeypatch, visible, expected):
    def start(command, environment, *_, **__):
        raise FsodError(f"It sees {environment['CUDA_VISIBLE_DEVICES']}.")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(triton, "find_gpu", lambda number: number < 3)
    monkeypatch.setattr("fsod_deploy.runtime.check_onnx_gpu", lambda number: None)
    monkeypatch.setattr(triton, "TritonProcess", start)
    for device, message in (("cuda:1", f"It sees {expected}."), ("cuda:3", "no CUDA device 3")):
        with pytest.raises(FsodError, match=message), free_server(one_task, device=device):
            pass


def test_without_triton_the_message_gives_the_install_command(one_task, monkeypatch):
    needs_triton()
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pytriton", None)
    with pytest.raises(TritonUnavailable, match=r"fsod-deploy\[serve\]"), Server(one_task, "127.0.0.1", 0, 0, 0):
        pass


@pytest.mark.gpu
def test_the_server_takes_the_gpu(one_task):
    with free_server(one_task) as server, TritonDetector(server.grpc_url) as client:
        assert server.device == client.device == "cuda"
        assert len(client.predict(halves())) == 2
