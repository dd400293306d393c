import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import psutil
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from fsod_deploy.serving.server.installation import TritonUnavailable, find_triton
from fsod_deploy.serving.server.triton import Server
from tests.support import unavailable

OTHER_TASK = "z_0.+=@,~-"  # every sign that a name may have


def needs_triton():
    """Call this first in a test or a fixture that starts a server."""
    try:
        find_triton()
    except TritonUnavailable as error:
        unavailable(str(error))


def free_server(repository, **options):
    """A `Server` on free loopback ports."""
    needs_triton()
    return Server(repository, **{"http_port": 0, "grpc_port": 0, "metrics_port": 0} | options)


def put_triton_on_path(folder, monkeypatch, repository=None):
    """The embedded Triton, passing for NVIDIA's full one. With `repository`, it loads that, unstaged."""
    needs_triton()
    command, environment = find_triton().prepare(folder)
    wrapper = folder / "bin" / "tritonserver"
    wrapper.parent.mkdir()
    script = f"#!{sys.executable}\nimport os, sys\noptions = sys.argv[1:]\n"
    if repository:
        script += "options = [each for each in options if not each.startswith('--model-repository')]\n"
        command.append(f"--model-repository={repository}")
    wrapper.write_text(f"{script}os.execve({command[0]!r}, {command!r} + options, {environment!r})\n")
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(wrapper.parent), prepend=os.pathsep)
    assert not find_triton().embedded


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:  # it was collected between the two questions
        return True


def metric(server, name, **labels):
    """The sum of a server's samples that have these labels."""
    families = text_string_to_metric_families(urllib3.request("GET", server.metrics_url).data.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    assert samples or name.startswith("fsod_")  # ours appear with their first count
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def under_load(*calls):
    """Repeat each call in a thread during the block, and raise the first failure. Yields the answers, by call."""
    stop, answers = Event(), [[] for _ in calls]

    def repeat(call, given):
        while not stop.wait(0.003) and len(given) < 100_000:
            given.append(call())

    with ThreadPoolExecutor(len(calls)) as pool:
        futures = list(map(pool.submit, [repeat] * len(calls), calls, answers))
        try:
            yield answers
        finally:
            stop.set()
        for future in futures:
            future.result()


def eventually(condition):
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.1)
    return False
