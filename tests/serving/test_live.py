"""Changes to a repository while it is served, on both layouts: pooled heads, and one model for each step."""

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import groupby

import psutil
import pytest
import urllib3
from tritonclient import grpc
from tritonclient.utils import InferenceServerException

import fsod_deploy
from fsod_deploy import Connection, FsodError
from fsod_deploy.runtime.repository import read_task
from tests.export.toy import DECODING, export_toy, halves, snapshot, stage_toy
from tests.serving.support import eventually, free_server, metric, put_triton_on_path, under_load
from tests.support import run_cli

NO_RETRY = Connection(retries=0)


def named(label):
    return replace(DECODING, classes=(label, "g", "b"))


@pytest.fixture(params=["pooled", "apart"])
def live(request, tmp_path, monkeypatch):
    if request.param == "apart":
        put_triton_on_path(tmp_path, monkeypatch)
    for task in ("toy", "steady"):
        export_toy(tmp_path / "repo", task, decoding=named("one"))
    with free_server(tmp_path / "repo", live=True, device="cpu") as server:
        yield tmp_path / "repo", server


def test_no_request_fails_while_tasks_are_added_updated_rolled_back_and_removed(live):
    repository, server = live

    def change(*arguments):
        result = run_cli(*arguments, "--server", server.grpc_url)
        assert result.exit_code == 0, result.stderr
        count = len(answers[0])
        assert eventually(lambda: len(answers[0]) > count + 1)

    def processes():
        return len(psutil.Process(server.pid).children())

    at_first = processes()
    with ExitStack() as stack:
        urls = f"{server.grpc_url}/toy", f"{server.http_url}/toy", f"{server.http_url}/steady"
        clients = [stack.enter_context(fsod_deploy.load(url, connection=NO_RETRY)) for url in urls]
        group = stack.enter_context(fsod_deploy.load_tasks(server.grpc_url, connection=NO_RETRY))
        calls = [partial(client.predict, halves()) for client in clients]
        with under_load(*calls, lambda: group.predict(halves())["toy"]) as answers:
            export_toy(repository, "new", decoding=named("new"))
            change("load", repository / "new")
            with fsod_deploy.load_tasks(server.http_url) as now:
                assert now.predict(halves())["new"].labels[0] == "new"
            export_toy(repository, decoding=named("two"))
            change("load", repository / "toy")
            export_toy(repository, decoding=named("three"), trunk_key="a trunk of its own")
            change("load", repository / "toy")
            change("rollback", repository / "toy")
            change("load", repository / "toy", "--version", 1)
            change("remove", repository / "new", "--yes")
            assert eventually(lambda: processes() == at_first)

    stories = [[label for label, _ in groupby(found.labels[0] for found in some)] for some in answers]
    assert stories[0] == ["one", "two", "three", "two", "one"]
    assert stories[2] == ["one"]
    assert stories[1][-1] == stories[3][-1] == "one"
    listed = json.loads(run_cli("tasks", server.http_url, "--json").stdout)
    assert [(task["name"], task["version"]) for task in listed] == [("steady", 1), ("toy", 1)]
    assert (
        metric(server, "fsod_detections_total", task="steady", **{"class": "one"})
        == len(answers[2]) + len(answers[3]) + 1
    )
    with pytest.raises(FsodError, match="no task 'new'"):
        fsod_deploy.load(f"{server.grpc_url}/new")


def test_a_version_that_fails_to_load_leaves_the_old_one_serving(live):
    repository, server = live
    with fsod_deploy.load(f"{server.grpc_url}/toy", connection=NO_RETRY) as toy:
        with under_load(partial(toy.predict, halves())) as (answers,):
            for role in ("head", "trunk"):
                with stage_toy(repository, decoding=named("broken"), trunk_key=role) as task:
                    (task._scratch / role / "1" / "model.onnx").write_bytes(b"damaged")
                    task.commit({})
                result = run_cli("load", repository / "toy", "--server", server.http_url)
                assert result.exit_code == 1
                assert "ONNX Runtime cannot load" in result.stderr
                assert "still serves" in result.stderr
            assert "toy does not load" in run_cli("tasks", server.grpc_url).stderr
            assert urllib3.request("GET", f"{server.http_url}/v2/health/ready").status == 200
        assert {found.labels[0] for found in answers} == {"one"}
        export_toy(repository, decoding=named("mended"))
        assert run_cli("load", repository / "toy", "--server", server.http_url).exit_code == 0
        assert toy.predict(halves()).labels[0] == "mended"


def test_nobody_else_controls_a_live_server_and_it_outlives_its_last_task(tmp_path):
    export_toy(tmp_path)
    with free_server(tmp_path, live=True, device="cpu") as server:
        at_first = server.pid
        assert urllib3.request("POST", f"{server.http_url}/v2/repository/models/toy/unload", json={}).status == 403
        with (
            grpc.InferenceServerClient(server.grpc_url[7:]) as client,
            pytest.raises(InferenceServerException, match="restricted"),
        ):
            client.unload_model("toy")
        assert run_cli("remove", tmp_path / "toy", "--yes", "--server", server.http_url).exit_code == 0
        with stage_toy(tmp_path) as task:
            (task._scratch / "head" / "1" / "model.onnx").write_bytes(b"damaged")
            task.commit({})
        result = run_cli("load", tmp_path, "--server", server.grpc_url)
        assert (result.exit_code, "ONNX Runtime cannot load" in result.stderr) == (1, True)
        export_toy(tmp_path, decoding=named("again"))
        assert run_cli("load", tmp_path, "--server", server.http_url).exit_code == 0
        with fsod_deploy.load_tasks(server.grpc_url) as group:
            assert group.predict(halves())["toy"].labels[0] == "again"
        assert server.pid == at_first  # the end of an unloaded step is no death


def test_a_server_that_is_not_live_is_refused_before_anything_changes(server, repository):
    before = snapshot(repository)
    result = run_cli("rollback", repository / "toy", "--server", server.http_url)
    assert (result.exit_code, "--live" in result.stderr) == (1, True)
    assert snapshot(repository) == before
    assert read_task(repository / "toy").version == 2


def test_a_task_whose_config_is_copied_in_first_is_served_once_it_is_whole(live, tmp_path):
    repository, server = live
    record = export_toy(tmp_path / "other", "late")
    (tmp_path / "other" / "late").rename(repository / "late")
    assert eventually(lambda: "lacks" in run_cli("tasks", server.http_url).output)
    for step in (record.steps.head, record.steps.postprocess):
        (tmp_path / "other" / step).rename(repository / step)
    assert eventually(lambda: "late" in server.tasks)


def test_a_run_of_changes_does_not_use_up_the_slots(tmp_path, monkeypatch):
    monkeypatch.setattr("fsod_deploy.serving.server.model_manager._LINGER_SECONDS", 1)
    monkeypatch.setattr("fsod_deploy.serving.server.triton._SPARE_SLOTS", 7)
    export_toy(tmp_path)
    with free_server(tmp_path, live=True, device="cpu") as server:
        for _ in range(9):
            export_toy(tmp_path)
            fsod_deploy.load_version(tmp_path, servers=server.http_url)
