"""`predict` on a video beside `benchmark` on the same frames as JPEGs, and the command's memory over an hour of video.

Without VIDEO, the clip is a generated 1280 x 720 pan. The hour is 160 x 96, for the tests' toy model.
"""

import runpy
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import av
import click
import numpy as np
import psutil
from _common import ROOT, Targets
from numpy.typing import NDArray
from PIL import Image

import fsod_deploy as fd
from fsod_deploy.data import generated_images, read_image

_ROUNDS, _ROUND_SECONDS, _MOST_FRAMES = 5, 3.0, 100


def pan(count: int, width: int, height: int) -> Iterator[NDArray[np.uint8]]:
    scene = np.asarray(read_image(generated_images()[0])[0].resize((width + 2 * count, height)))
    return (scene[:, 2 * number : 2 * number + width].copy() for number in range(count))


def write(path: Path, frames: Iterable[NDArray[np.uint8]], rate: int) -> Path:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", rate, {"preset": "veryfast"})
        for pixels in frames:
            if not stream.codec_context.is_open:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    return path


def repeated(clip: Path, path: Path, times: int) -> Path:
    with av.open(str(clip)) as source, av.open(str(path), "w") as target:
        video = source.streams.video[0]
        stream, length = target.add_stream_from_template(video), video.duration or 0
        packets = [(bytes(one), one.pts or 0, one.dts or 0, one.is_keyframe) for one in source.demux(video) if one.size]
        for turn in range(times):
            for content, pts, dts, is_keyframe in packets:
                packet = av.Packet(content)
                packet.pts, packet.dts, packet.is_keyframe = pts + turn * length, dts + turn * length, is_keyframe
                packet.stream, packet.time_base = stream, video.time_base
                target.mux(packet)
    return path


def throughput(detector: fd.Detector, video: Path, folder: Path) -> float:
    """The median ratio of rounds that take turns. A video's time runs from its first answer to its last."""
    began = time.perf_counter()
    with closing(detector.predict_video(video)) as frames:
        for frame in islice(frames, _MOST_FRAMES):
            Image.fromarray(frame.image).save(folder / f"{frame.index:04}.jpg", quality=90)
            if frame.index >= 6 and time.perf_counter() - began > _ROUND_SECONDS:
                break
    count, ratios = frame.index, []
    for _ in range(_ROUNDS):
        images = fd.benchmark(detector, images=folder, requests=count).runs[0].images_per_s
        with closing(detector.predict_video(video)) as frames:  # it decodes ahead at both ends alike
            times = [time.perf_counter() for _ in islice(frames, count + 1)]
        rate = count / (times[-1] - times[0])
        click.echo(f"{rate:8.2f} frames/s of video, {images:8.2f} images/s in benchmark")
        ratios.append(rate / images)
    return median(ratios)


def growth(folder: Path, rate: int) -> float:
    """The megabytes that `predict --json --draw` gains from the end of the sixth minute to the last."""
    runpy.run_path(str(ROOT / "tests/export/toy.py"))["export_toy"](folder / "repo")
    hour = repeated(write(folder / "ten.mp4", pan(10 * rate, 160, 96), rate), folder / "hour.mp4", 360)
    command = [
        sys.executable,
        "-m",
        "fsod_deploy.cli",
        "predict",
        folder / "repo",
        hour,
        "--json",
        "--draw",
        folder / "out",
    ]
    megabytes, rows = [], 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        for line in process.stdout or ():
            if line.startswith(b'    "frame"') and (rows := rows + 1) % (60 * rate) == 1:
                megabytes.append(psutil.Process(process.pid).memory_info().rss / 1e6)
    if process.returncode or rows != 3600 * rate:
        raise click.ClickException(f"predict gave {rows} rows and status {process.returncode}.")
    click.echo(f"{rows:,} frames; MB every sixth minute: {', '.join(f'{one:.0f}' for one in megabytes[6::6])}")
    return max(megabytes[6:]) - megabytes[6]


@click.command(help=__doc__)
@click.argument("target")
@click.argument("video", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=False)
@click.option("--hour-rate", default=3, help="The hour's frames a second; 0 leaves it out. [default: 3]")
def main(target: str, video: Path | None, hour_rate: int) -> None:
    targets = Targets()
    with TemporaryDirectory() as name:
        (jpegs := (folder := Path(name)) / "jpegs").mkdir()
        video = video or write(folder / "pan.mp4", pan(_MOST_FRAMES + 10, 1280, 720), 25)
        with fd.load(target) as detector:
            targets.at_least("Throughput over benchmark's", throughput(detector, video, jpegs), 0.9)
        if hour_rate:
            targets.at_most("MB gained over an hour", growth(folder, hour_rate), 20)
    targets.finish()


if __name__ == "__main__":
    main()
