"""Steps that pause, hang or are only slow, and the threads that watch them."""

import errno
import queue
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import urllib3
from tritonclient import grpc
from tritonclient.utils import InferenceServerException

import fsod_deploy
from fsod_deploy.serving.server import hangs, supervisor
from tests.export.toy import DECODING, encode, export_toy, halves
from tests.serving.support import eventually, free_server
from tests.serving.test_front import IMAGE, tensor
from tests.serving.test_healing import kill, status, step_process
from tests.serving.test_limits import busy_trunk


def detect(server, image=IMAGE, task="toy"):
    return urllib3.request("POST", f"{server.http_url}/detect/{task}", body=image, retries=False, timeout=100)


def over_http(server):
    assert detect(server).status == 503


def over_grpc(server):
    with grpc.InferenceServerClient(server.grpc_url[7:]) as client, pytest.raises(InferenceServerException) as failure:
        client.infer("toy", tensor(IMAGE), client_timeout=100)
    assert failure.value.status() == "StatusCode.UNAVAILABLE"


def over_a_stream(server):
    errors = queue.Queue()
    with grpc.InferenceServerClient(server.grpc_url[7:]) as client:
        client.start_stream(lambda result, error: errors.put(error))
        client.async_stream_infer("toy", tensor(IMAGE))
        assert "UNAVAILABLE" in str(errors.get(timeout=100))


def has_recovered(server, before):
    return eventually(lambda: server.pid != before and detect(server).status == 200)


@pytest.fixture(scope="module")
def obliging(tmp_path_factory):
    """Its first step runs the line of Python that is given to it, for each request. `sliced` has a slow trunk."""
    repository = tmp_path_factory.mktemp("obliging")
    (line := repository / ".line").touch()
    step = repository / export_toy(repository).steps.preprocess / "1" / "model.py"
    slow = busy_trunk("int64[2] sides = {3000,3000}")
    export_toy(repository, "sliced", decoding=replace(DECODING, slice=96), write_trunk=slow, trunk_key="slow")
    step.write_text(
        step.read_text().replace("        new = ", f"        exec(open({str(line)!r}).read())\n        new = ")
    )
    with pytest.MonkeyPatch.context() as patch, free_server(repository, device="cpu", live=True) as server:
        patch.setattr(supervisor, "MOST_DEATHS", 99)
        yield server, line


@pytest.mark.parametrize("ask", [over_http, over_grpc, over_a_stream])
def test_a_step_that_triton_has_lost_is_the_servers_fault(obliging, monkeypatch, ask):
    """As when it waits for the swap: the watcher sees nothing, and only Triton's error tells."""
    server, _ = obliging
    monkeypatch.setattr(hangs, "STOPPED_SECONDS", 1000)
    before = server.pid
    step_process(server, "preprocess").suspend()
    ask(server)
    assert has_recovered(server, before)


def test_a_suspended_step_is_replaced_with_no_request_to_show_it(obliging):
    server, _ = obliging
    before = server.pid
    step_process(server, "head").suspend()
    assert eventually(lambda: server.pid != before)
    assert has_recovered(server, before)


def test_a_client_cannot_cause_a_restart_with_tritons_words(obliging):
    server, _ = obliging
    before, words = server.pid, "Stub process 'trunk-0123456789ab_0_0' is not healthy."
    with grpc.InferenceServerClient(server.grpc_url[7:]) as client:
        for model, options in ((words, {}), ("toy", {"parameters": {"threshold": words}, "request_id": words})):
            with pytest.raises(InferenceServerException, match="not healthy"):
                client.infer(model, tensor(IMAGE), **options)
    assert (detect(server).status, server.pid) == (200, before)


@pytest.mark.parametrize("hang", ["import time; time.sleep(1000)", "while True: pass"])
def test_a_step_that_hangs_gives_503_and_is_replaced(obliging, monkeypatch, hang):
    server, line = obliging
    monkeypatch.setattr(hangs, "IDLE_SECONDS", 1 if "sleep" in hang else 1000)
    monkeypatch.setitem(hangs.COMPUTING_SECONDS, "preprocess", 1000 if "sleep" in hang else 0.5)
    before = server.pid
    line.write_text(hang)
    try:
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(over_grpc, server)
            over_http(server)
            other.result()
    finally:
        line.write_text("")
    assert has_recovered(server, before)


def test_a_slow_step_and_one_that_waits_for_it_are_left_alone(obliging, monkeypatch):
    server, line = obliging
    monkeypatch.setattr(hangs, "IDLE_SECONDS", 0.4)
    before = server.pid
    line.write_text("import time\nend = time.process_time() + 1.5\nwhile time.process_time() < end: pass")
    try:
        assert detect(server).status == 200
    finally:
        line.write_text("")
    assert detect(server, encode(halves(height=96, width=200)), "sliced").status == 200
    assert server.pid == before


def test_another_failure_of_a_step_does_not_blame_the_image(obliging):
    server, line = obliging
    line.write_text("raise MemoryError")
    try:
        assert detect(server).status == 500
    finally:
        line.write_text("")


def failing(monkeypatch, owner, name, errors):
    """Have one object's method raise these first. Other servers run in this process too."""
    real = getattr(owner, name)

    def fail(*arguments, **options):
        if errors:
            raise errors.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, fail)
    return errors


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_supervision_outlasts_passing_errors_and_liveness_shows_its_end(tmp_path, monkeypatch):
    shortage = OSError(errno.EMFILE, "Too many open files")
    export_toy(tmp_path)
    with free_server(tmp_path, device="cpu", live=True) as server:
        pending = [
            failing(
                monkeypatch, server._supervisor.triton, "note_steps", [shortage, psutil.AccessDenied(), KeyError()]
            ),
            failing(monkeypatch, server._supervisor, "_launch", [shortage] * (supervisor.MOST_DEATHS + 1)),
            failing(monkeypatch, server._manager._staging, "place", [shortage, KeyError()]),
        ]
        export_toy(tmp_path, "later")
        assert eventually(lambda: "later" in server.tasks and not pending[0])
        before = server.pid
        kill(server, "trunk")
        assert has_recovered(server, before)
        assert (any(pending), status(server, "live")) == (False, 200)

        failing(monkeypatch, server._supervisor.triton, "note_steps", [SystemExit()])
        with pytest.raises(fsod_deploy.FsodError, match="watcher has ended"):
            server.wait()
        assert status(server, "live") == 503


def test_a_server_that_cannot_watch_for_long_gives_up(tmp_path, monkeypatch):
    export_toy(tmp_path)
    with free_server(tmp_path, device="cpu") as server:
        monkeypatch.setattr(supervisor, "BLIND_SECONDS", 0.5)
        failing(
            monkeypatch, server._supervisor.triton, "note_steps", [OSError(errno.EMFILE, "Too many open files")] * 100
        )
        with pytest.raises(fsod_deploy.FsodError, match=r"cannot be watched.*Too many"):
            server.wait()
        assert status(server, "live") == 503
