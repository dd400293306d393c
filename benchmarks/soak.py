"""Good and bad requests from 32 clients to the toy model, while steps and Triton are killed and tasks change.

Nothing is killed in the last third, whose first and last quarters are compared in memory.
"""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from threading import Event

import click
import numpy as np
import psutil
import urllib3
from _common import Targets
from _served import TOY, Served, binary_body, grpc_message, json_body, serving
from tritonclient.grpc import InferResult, service_pb2

from fsod_deploy import remove, rollback

_TASKS = "steady", "changing", "passing"
_OVERSIZED = binary_body(bytes(91_000_000))


def good_request(served: Served, rng: random.Random) -> str:
    """The toy scores how red the left half is, so each request has an answer of its own."""
    task, red = rng.choice(_TASKS), rng.randrange(210, 256)
    image = TOY["encode"](TOY["halves"]((red, 0, 0), height=32, width=48)) + bytes(
        rng.choice([0, 0, 0, 100_000, 2_000_000])
    )
    if over_grpc := rng.random() < 0.5:
        status, content = served.call(grpc_message(task, image))
    else:
        status, content = served.post(task, json_body(image))
    if status != 200:
        absent = task == "passing" and status in (400, 404) and b"unknown model" in content
        return "503" if status == 503 else "removed" if absent else f"FAULT: {status} {content[:150]!r}"
    if over_grpc:
        result = InferResult(service_pb2.ModelInferResponse.FromString(content))
        score, label = result.as_numpy("scores")[0, 0], result.as_numpy("labels")[0, 0].decode()
    else:
        first = {output["name"]: output["data"][0] for output in json.loads(content)["outputs"]}
        score, label = first["scores"], first["labels"]
    return "right" if np.isclose(score, red / 255, atol=1e-4) and label.startswith(task) else "FAULT: a wrong answer"


def bad_request(served: Served, rng: random.Random) -> str:
    cut = TOY["encode"](TOY["halves"]())[: rng.randrange(100)]
    status, content = rng.choice(
        [
            lambda: served.post("steady", b"[" * 200_000),
            lambda: served.post("steady", rng.randbytes(999)),
            lambda: served.post("steady", json_body(cut)),
            lambda: served.post(
                "steady", json_body(cut).replace(b'BYTES", "shape": [1', b'FP32", "shape": [999999999')
            ),
            lambda: served.post("steady", *_OVERSIZED),
            lambda: served.call(grpc_message("steady", cut)),
        ]
    )()
    return "503" if status == 503 else "refused" if status in (400, 413) else f"FAULT: {status} {content[:150]!r}"


def client(served: Served, seed: int, stop: Event) -> Counter[str]:
    rng, outcomes = random.Random(seed), Counter[str]()
    while not stop.wait(rng.expovariate(1)):
        try:
            outcomes[(bad_request if rng.random() < 0.3 else good_request)(served, rng)] += 1
        except OSError as error:
            outcomes[f"FAULT: no answer, {error!r}"] += 1
    return outcomes


def export(repository: Path, task: str, mark: int = 0) -> None:
    TOY["export_toy"](repository, task, decoding=replace(TOY["DECODING"], classes=(f"{task} {mark}", "g", "b")))


def change(repository: Path, rng: random.Random) -> None:
    export(repository, "changing", rng.randrange(1000))
    if rng.random() < 0.3:
        rollback(repository / "changing")
    remove(repository / "passing") if (repository / "passing").exists() else export(repository, "passing")


def kill_and_time(served: Served, rng: random.Random) -> float:
    """The seconds until it is ready again."""
    (triton,) = (each for each in served.process.children() if each.name() == "tritonserver")
    with suppress(psutil.NoSuchProcess):
        rng.choice([triton, *triton.children()]).kill()
    start = time.monotonic()
    while time.monotonic() - start < 120:
        time.sleep(0.3)
        if urllib3.request("GET", f"http://{served.http}/v2/health/ready", retries=False).status == 200:
            break
    return time.monotonic() - start


@click.command(help=__doc__)
@click.option("--minutes", default=10.0, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(minutes: float, seed: int) -> None:
    targets, rng, stop = Targets(), random.Random(seed), Event()
    recoveries: list[float] = []
    megabytes = []
    with TemporaryDirectory() as folder:
        for task in _TASKS:
            export(repository := Path(folder), task)
        with serving(repository, "--live") as served, ThreadPoolExecutor(32) as pool:
            clients = [pool.submit(client, served, 32 * seed + number, stop) for number in range(32)]
            end = time.monotonic() + 60 * minutes
            try:
                while time.monotonic() < end - 20 * minutes:
                    for _ in range(rng.randrange(4, 12)):
                        time.sleep(4)
                        change(repository, rng)
                    time.sleep(rng.random())  # so that some kills meet a load
                    recoveries.append(kill_and_time(served, rng))
                while time.monotonic() < end:  # a restart would hide a leak
                    time.sleep(2)
                    megabytes.append(served.megabytes())
                    change(repository, rng)
            finally:
                stop.set()
            outcomes = sum((each.result() for each in clients), Counter[str]())
    click.echo(f"{len(recoveries)} kills, {outcomes.total()} requests: {dict(outcomes)}")
    first, last = median(megabytes[: len(megabytes) // 4]), median(megabytes[-(len(megabytes) // 4) :])
    targets.at_most("Wrong or missing answers", sum(n for kind, n in outcomes.items() if kind.startswith("FAULT")), 0)
    targets.at_least("Right answers", outcomes["right"], 1)
    targets.at_most("Slowest recovery, seconds", max(recoveries), 60)
    targets.at_most(f"Memory at the end of the stretch without kills, against {first:.0f} MB", last / first, 1.1)
    targets.finish()


if __name__ == "__main__":
    main()
