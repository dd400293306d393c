"""The tests' toy model on Triton: 10,000 requests, bad images, and an overload."""

import io
import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
from _common import ROOT, Targets, in_turns, server_gigabytes
from PIL import Image

from fsod_deploy import BusyError, Connection, Detector, FsodError, load
from fsod_deploy.data.images import MAX_SENT_BYTES
from fsod_deploy.data.synthetic.noise import generated_images
from fsod_deploy.serving.client.remote import connect
from fsod_deploy.serving.client.transport import OUTPUTS, Refused
from fsod_deploy.serving.server.triton import Server


def outcomes(detector: Detector, image: bytes, requests: int, callers: int) -> list[type | None]:
    def send(_: int) -> type | None:
        try:
            detector.predict(image)
        except FsodError as error:
            return type(error)
        return None

    with ThreadPoolExecutor(callers) as pool:
        return list(pool.map(send, range(requests)))


def slowest_refusal(url: str, image: bytes) -> float:
    """In seconds, by the server itself: the client's own check is passed by."""
    huge = io.BytesIO()
    Image.new("1", (12_000, 12_000)).save(huge, "PNG")
    seconds = []
    with closing(connect(url, None)[0]) as transport:
        for bad in (b"", image[: len(image) // 2], b"no image", huge.getvalue(), image + bytes(MAX_SENT_BYTES)):
            start = time.perf_counter()
            with suppress(Refused):
                transport.infer("toy", np.array([[bad]], object), {}, OUTPUTS)
                raise click.ClickException("A bad image was answered.")
            seconds.append(time.perf_counter() - start)
    return max(seconds)


@click.command(help=__doc__)
def main() -> None:
    toy, targets, (photo,) = runpy.run_path(str(ROOT / "tests/export/toy.py")), Targets(), generated_images(1)
    small = toy["encode"](toy["halves"]())
    with TemporaryDirectory() as repository:
        toy["export_toy"](Path(repository))
        with (
            Server(repository, http_port=0, grpc_port=0, metrics_port=0, device="cpu", max_queue=8) as server,
            load(server.grpc_url, connection=Connection(retries=0)) as detector,
        ):
            failed, gigabytes = 0, []
            for _ in range(10):
                failed += sum(map(bool, outcomes(detector, small, 1000, 4)))
                gigabytes.append(server_gigabytes(server.pid))
            click.echo("MB after each thousand: " + ", ".join(f"{1000 * each:.0f}" for each in gigabytes))
            targets.at_most("Failures in 10,000 requests", failed, 0)
            targets.at_most("Memory at the end, against after 1,000", gigabytes[-1] / gigabytes[0], 1.05)

            before = in_turns({"before the overload": detector.predict}, [photo] * 30).popitem()[1]
            results = outcomes(detector, photo, 2000, 64)
            after = in_turns({"after it": detector.predict}, [photo] * 30).popitem()[1]
            targets.at_least("Refused as busy, of 2,000 from 64 callers", results.count(BusyError), 1)
            targets.at_most("Failed otherwise", len(results) - results.count(BusyError) - results.count(None), 0)
            targets.at_most("Latency after, against before", after / before, 1.3)
            for url in (server.http_url, server.grpc_url):
                targets.at_most(
                    f"Slowest refusal of a bad image over {url[:4]}, seconds", slowest_refusal(url, photo), 1
                )
    targets.finish()


if __name__ == "__main__":
    main()
