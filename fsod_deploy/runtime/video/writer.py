"""Writing frames as an MP4 that any player opens: H.264 in 4:2:0, with each frame at its own time."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import Image, ImageOps

from ...errors import FsodError
from ...files import writing
from ...progress import log
from ...scratch import scratch_in
from ..drawing import DRAWING_MARK
from ..hardware import usable_cores

_TICK = Fraction(1, 60_000)
_MOST_THREADS = 4  # each holds frames of its own
_LONGEST_STEP = round(3600 / _TICK)  # MP4 has 31 bits for how long a frame lasts
# Written second by second, so that it plays however the process ends. Closing turns it into an ordinary MP4.
_RECORDING = {"movflags": "+hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}


def is_drawn_video(path: Path) -> bool:
    with suppress(av.FFmpegError), av.open(f"file:{path}", "r", "mp4") as container:
        return container.metadata.get("comment") == DRAWING_MARK
    return False


class VideoWriter:
    """Without any frame there is no file. A `recording` cannot be made again, so it replaces none and always stays."""

    def __init__(self, target: Path, rate: Fraction, *, recording: bool) -> None:
        self._target, self._rate, self._recording = target, rate, recording
        self._files, self._converter = ExitStack(), VideoReformatter()
        self._stream: av.VideoStream | None = None
        self._pts = -1
        self._start: float | None = None  # a live source's first frames may have been dropped

    def close(self, *, whole: bool) -> None:
        """Only a whole drawing replaces an earlier one."""
        with self._explained(), self._files:
            if not self._stream:
                return
            self._mux(self._stream.encode(None))
            self._container.close()
            if self._recording:
                return
            if not whole and (earlier := self._target).exists():
                self._target = _claim(earlier.with_stem(f"{earlier.stem}-unfinished"))
                log.warning("%s stays as it was. The frames so far are in %s.", earlier, self._target)
            self._path.replace(self._target)

    def add(self, image: Image.Image, seconds: float) -> None:
        with self._explained():
            try:
                self._add(image, seconds)
            except BaseException:
                self._stream = None
                with self._files:  # which deletes a scratch file
                    raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with writing(self._target):
                yield
        except av.FFmpegError as error:
            problem = f"{self._target} cannot be written ({error.strerror})."
            raise FsodError(problem, fix="Choose another folder, or leave out --draw.") from None

    def _add(self, image: Image.Image, seconds: float) -> None:
        even = image.width + image.width % 2, image.height + image.height % 2
        stream = self._stream = self._stream or self._open(*even)
        size = stream.codec_context.width, stream.codec_context.height
        if even != size:  # a stream may change its size
            image = ImageOps.pad(image, size)
        pixels = np.asarray(image)
        if image.size != size:
            pixels = np.pad(pixels, ((0, image.height % 2), (0, image.width % 2), (0, 0)), "edge")
        frame = self._converter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        self._start = seconds if self._start is None else self._start
        self._start = max(self._start, seconds - float((self._pts + _LONGEST_STEP) * _TICK))
        self._pts = max(round((seconds - self._start) / _TICK), self._pts + 1)
        frame.pts, frame.time_base = self._pts, _TICK
        self._mux(stream.encode(frame))

    def _open(self, width: int, height: int) -> av.VideoStream:
        options = {"preset": "veryfast", "crf": "20", "bf": "0"}
        if self._recording:
            self._path, layout = _claim(self._target), _RECORDING
            options["tune"] = "zerolatency"  # or the encoder would hold back a slow detector's last minute
        else:
            self._path, layout = self._files.enter_context(scratch_in(self._target.parent)), {"movflags": "+faststart"}
        self._container = av.open(f"file:{self._path}", "w", "mp4", container_options=layout)
        self._files.enter_context(self._container)
        self._container.metadata["comment"] = DRAWING_MARK
        stream = self._container.add_stream("h264", self._rate.limit_denominator(1001) or 1, options)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        stream.time_base = codec.time_base = _TICK
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        codec.thread_type, codec.thread_count = "FRAME", min(usable_cores(), _MOST_THREADS)
        return stream

    def _mux(self, packets: "Iterable[av.Packet[Any]]") -> None:
        for packet in packets:
            packet.duration = round(1 / self._rate / _TICK)  # only the last one's counts
            self._container.mux(packet)


def _claim(path: Path) -> Path:
    """A new, empty file of this name, with a number if that is taken. Another process may want it at the same time."""
    for number in count(1):
        with suppress(FileExistsError):
            (free := path.with_stem(path.stem + f"-{number}" * (number > 1))).touch(exist_ok=False)
            break
    return free
