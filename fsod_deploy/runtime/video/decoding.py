"""One opening of a video source: its frames and their times."""

import struct
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from ...errors import VideoError
from .damage import Completeness
from .opening import TIMEOUT_SECONDS, Opening, reason_of
from .pixels import Decoded
from .sources import VideoSource

MAX_PIXELS = 8192 * 8192
_HIDING_DAMAGE = ("hevc", "mjpeg")  # these decoders report none unless they are told to fail at any fault
_USUAL_RATE = 25
_LONGEST_STEP_SECONDS = 10.0  # in a stream, a longer one is a jump of its timestamps


class Broken(Exception):
    """The frames end before the video does. The text says why."""


class Decoder:
    """One thread at a time may use it."""

    def __init__(self, source: VideoSource, *, strict: bool = True) -> None:
        self._source = source
        self._opening = Opening(source)
        self._container = container = self._opening.container
        try:
            self._video = video = _main_video(container, source)
        except VideoError:
            container.close()
            raise
        self.rate = Fraction() + (video.guessed_rate or video.average_rate or _USUAL_RATE)
        self.has_end = bool(container.duration)
        self.in_bursts = container.format.name == "hls"
        endless = not self.has_end and (self.in_bursts or (container.size or 0) <= 0)
        self.live = source.surely_live or (source.kind == "web" and endless)
        codec = video.codec_context
        self.can_reopen = not self.live and (source.kind == "web" or Path(source.name).is_file())
        self._strict = strict and self.can_reopen and codec.name in _HIDING_DAMAGE
        codec.options = {"max_pixels": str(MAX_PIXELS), "err_detect": "crccheck" + "+explode" * self._strict}
        if codec.name == "h264" and not self.live:
            codec.thread_count = 1  # with more, it does not mark all the frames that it had to patch

    def frames(self) -> Iterator[Decoded]:
        """Raises `Broken` after the last good frame."""
        decoded = None
        try:
            for decoded in self._frames():
                yield decoded
        except Broken:
            if decoded or not self._strict:
                raise
            with closing(Decoder(self._source, strict=False)) as lenient:  # a fault from the start is its encoder's
                yield from lenient.frames()

    def _frames(self) -> Iterator[Decoded]:
        aspect = Fraction() + (self._video.sample_aspect_ratio or 1)
        clock = _Clock(self._container, self.rate, self.live)
        rotation, matrix = None, (1, 0, 0, 1)
        for frame in self._live_frames() if self.live else self._stored_frames():
            if frame.rotation != rotation:
                rotation, matrix = frame.rotation, _display_matrix(frame)
            if frame.width * frame.height * aspect > MAX_PIXELS:
                raise Broken(f"a frame has more than {MAX_PIXELS:,} pixels")
            yield Decoded(frame, clock.time_of(frame), aspect, matrix)

    def close(self) -> None:
        self._opening.close()

    def _live_frames(self) -> Iterator[av.VideoFrame]:
        """A lost packet spoils the frames up to the next keyframe at most, so it is passed over."""
        last_frame = time.monotonic()
        while True:
            try:
                packets = self._opening.packets(self._video)
                for packet in map(_copied, packets) if self._source.kind == "camera" else packets:
                    with suppress(av.FFmpegError):
                        for frame in self._video.decode(packet):
                            yield frame
                            last_frame = time.monotonic()
                    if time.monotonic() - last_frame > 3 * TIMEOUT_SECONDS:
                        raise Broken("what it sends cannot be decoded")
                return
            except BlockingIOError:  # a camera of macOS does not wait for its next frame
                time.sleep(0.005)
            except av.FFmpegError as error:
                raise Broken(reason_of(error)) from None

    def _stored_frames(self) -> Iterator[av.VideoFrame]:
        path = Path(self._source.name) if self._source.kind == "file" and self.can_reopen else None
        completeness = Completeness(self._container, self._video, self.rate, path)
        last, problem, spoiled, started = None, None, None, False
        try:
            for packet in self._opening.packets():
                if not packet.size:
                    continue
                if problem := completeness.add(packet):
                    break
                if packet.stream is not self._video:
                    continue
                started |= packet.is_keyframe  # a recording may begin between two keyframes
                try:
                    frames = self._video.decode(packet)
                except av.FFmpegError:
                    if not started:
                        continue
                    problem, spoiled = "a frame cannot be decoded", packet.pts
                    break
                for last in frames:
                    if last.is_corrupt:
                        raise Broken("a frame cannot be decoded")
                    yield last
            else:
                problem = completeness.at_end()
        except av.FFmpegError as error:
            problem = reason_of(error)
        try:
            held_back = self._video.codec_context.decode(None)
        except av.FFmpegError:
            raise Broken(problem or "a frame cannot be decoded") from None
        for frame in held_back:
            if frame.is_corrupt or (problem and (frame.pts == spoiled or not self._follows(frame, last))):
                raise Broken(problem or "a frame cannot be decoded")
            yield (last := frame)
        if problem:
            raise Broken(problem)

    def _follows(self, frame: av.VideoFrame, last: av.VideoFrame | None) -> bool:
        """Frames are stored out of order, so one that is shown between these two may be among the lost."""
        if last is None or frame.time is None or last.time is None or self._container.format.name == "avi":
            return last is None and frame.key_frame
        return frame.time - last.time < 1.5 / self.rate


class _Clock:
    """Times from 0 that always rise, though timestamps may be missing, start anywhere, and jump."""

    def __init__(self, container: InputContainer, rate: Fraction, live: bool) -> None:
        name, flags = container.format.name, container.format.flags
        known: Any = av.format.Flags
        unstamped = name in ("mpjpeg", "jpeg_pipe") or bool(flags & known.no_timestamps.value)
        self._by_arrival = live and unstamped
        self._by_decoding_order = name == "avi"  # which stores no other
        self._jumps = live or name == "hls"  # in a file, a step forwards is a pause of the recording
        self._step = float(1 / rate)
        self._time = -self._step
        self._origin: float | None = None

    def time_of(self, frame: av.VideoFrame) -> float:
        ticks = frame.dts if self._by_decoding_order else frame.pts
        stamp = float(ticks * frame.time_base) if ticks is not None and frame.time_base else None
        stamp = time.monotonic() if self._by_arrival else stamp
        step = 0.0 if stamp is None or self._origin is None else stamp - self._origin - self._time
        if step <= 0 or (self._jumps and step > _LONGEST_STEP_SECONDS):
            self._time += self._step
            self._origin = self._origin if stamp is None else stamp - self._time
        else:
            self._time += step
        return self._time


def _main_video(container: InputContainer, source: VideoSource) -> av.VideoStream:
    videos = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    best = container.streams.best("video")
    video = next((each for each in videos if each is best), videos[0] if videos else None)
    if video is None:
        problem = "holds no video. Give a file or stream that does."
    elif source.kind == "web" and container.format.name.endswith(("image2", "_pipe")) and (container.size or 0) > 0:
        problem = "is one image. Download it, and give the file."
    elif video.codec_context is None:
        problem = "has a codec that cannot be decoded here. Convert it to H.264."
    elif video.codec_context.width * video.codec_context.height > MAX_PIXELS:
        problem = f"has frames of more than {MAX_PIXELS:,} pixels. Scale it down."
    else:
        return video
    raise VideoError(f"{source.name} {problem}", path=source.name)


def _copied(packet: "av.Packet[Any]") -> "av.Packet[Any]":
    """A camera's packet, and a raw frame in it, lie in the driver's memory, which is gone once the camera is closed."""
    copy: av.Packet[Any] = av.Packet(packet.size)
    copy.update(bytes(packet))
    copy.pts, copy.dts, copy.time_base = packet.pts, packet.dts, packet.time_base
    return copy


def _display_matrix(frame: av.VideoFrame) -> tuple[int, int, int, int]:
    """Not for every frame: one whose side data was read is freed only by the garbage collector."""
    if (data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(data))
    return a, b, c, d
