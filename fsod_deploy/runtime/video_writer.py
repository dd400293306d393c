"""Writing frames as an MP4 that any player opens: H.264 in 4:2:0, with each frame at its own time."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import Image, ImageOps

from ..errors import FsodError
from ..files import staged
from .drawing import DRAWING_MARK
from .hardware import usable_cores

_TICK = Fraction(1, 60_000)
_MOST_THREADS = 4  # each holds frames of its own


def is_drawn_video(path: Path) -> bool:
    with suppress(av.FFmpegError), av.open(f"file:{path}", "r", "mp4", metadata_errors="replace") as container:
        return container.metadata.get("comment") == DRAWING_MARK
    return False


class VideoWriter:
    """`close` makes the frames so far a whole file. Without any, or after a failure to write, there is none."""

    def __init__(self, target: Path, rate: Fraction) -> None:
        self._target, self._rate = target, rate
        self._files, self._converter = ExitStack(), VideoReformatter()
        self._stream: av.VideoStream | None = None
        self._pts = -1
        self._start: float | None = None  # a live source's first frames may have been dropped

    def close(self) -> None:
        with self._explained(), self._files:
            if self._stream:
                self._mux(self._stream.encode(None))

    def add(self, image: Image.Image, seconds: float) -> None:
        with self._explained():
            try:
                self._add(image, seconds)
            except BaseException:
                self._stream = None
                with self._files:  # which deletes what was written
                    raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            problem = f"{self._target} cannot be written ({error.strerror})."
            raise FsodError(problem, fix="Choose another folder, or leave out --draw.") from None

    def _add(self, image: Image.Image, seconds: float) -> None:
        even = image.width + image.width % 2, image.height + image.height % 2
        stream = self._stream = self._stream or self._open(*even)
        if even != (stream.width, stream.height):  # a stream may change its size
            image = ImageOps.pad(image, (stream.width, stream.height))
        pixels = np.asarray(image)
        if image.size != (stream.width, stream.height):
            pixels = np.pad(pixels, ((0, image.height % 2), (0, image.width % 2), (0, 0)), "edge")
        frame = self._converter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        self._start = seconds if self._start is None else self._start
        self._pts = max(round((seconds - self._start) / _TICK), self._pts + 1)
        frame.pts, frame.time_base = self._pts, _TICK
        self._mux(stream.encode(frame))

    def _open(self, width: int, height: int) -> av.VideoStream:
        scratch = self._files.enter_context(staged(self._target))
        self._container = av.open(f"file:{scratch}", "w", "mp4", container_options={"movflags": "+faststart"})
        self._files.enter_context(self._container)
        self._container.metadata["comment"] = DRAWING_MARK
        options = {"preset": "veryfast", "crf": "20", "bf": "0"}
        stream = self._container.add_stream("h264", self._rate.limit_denominator(1001) or 1, options)
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        codec = stream.codec_context
        stream.time_base = codec.time_base = _TICK
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        codec.thread_type, codec.thread_count = "FRAME", min(usable_cores(), _MOST_THREADS)
        return stream

    def _mux(self, packets: "Iterable[av.Packet[Any]]") -> None:
        for packet in packets:
            packet.duration = round(1 / self._rate / _TICK)  # only the last one's counts
            self._container.mux(packet)
