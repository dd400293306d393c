"""Noticing that a part of a video file is missing. FFmpeg passes over a hole, and takes a cut for the end."""

from fractions import Fraction
from pathlib import Path
from typing import IO, Any

from av import Packet, VideoStream, time_base
from av.container import InputContainer

# These state their duration, to within so many seconds. That of the others is estimated from what is there.
_SLACK_SECONDS = {"matroska": 0.2, "flv": 0.2, "avi": 1.0, "asf": 1.0, "mxf": 1.0}
# A container's own bytes around a packet, and between two frames for clusters, tags and the like.
_BYTES_A_PACKET, _SLACK_BYTES = 32, 256
_HOLE_FRAMES, _MOST_REORDERED = 2.5, 16
_PARSER_DELAY = 2  # packets by which the mark of a jump may come early
_UNKNOWN_AVI_FRAMES = 2**30  # what FFmpeg writes to a pipe, where it cannot go back


class Completeness:
    """Compares a file's packets, of all its streams, with what its container promises."""

    def __init__(self, container: InputContainer, video: VideoStream, rate: Fraction, path: Path | None) -> None:
        self._container, self._video, self._path = container, video, path
        self._step = float(1 / rate)
        self._format = container.format.name.partition(",")[0]
        self._packets, self._reached = 0, 0.0
        # An alpha channel lies beside the packets.
        self._resyncs = self._format in ("matroska", "flv") and "alpha_mode" not in map(str.lower, video.metadata)
        self._due_at: int | None = None
        self._latest, self._since_jump = 0.0, 0

    def add(self, packet: "Packet[Any]") -> str | None:
        """What is wrong at this packet, if anything."""
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            self._reached = max(self._reached, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not self._video:
            if self._due_at is not None:
                self._due_at += packet.size + _BYTES_A_PACKET
            return None
        self._packets += 1
        if self._format == "mpegts":  # its counters also jump where two recordings were joined, before a keyframe
            self._since_jump = (
                0 if packet.is_keyframe else self._since_jump + (packet.is_corrupt or self._since_jump > 0)
            )
            if self._since_jump > _PARSER_DELAY:
                return "frames are missing"
        elif packet.is_corrupt:
            return "a frame is incomplete"
        return "frames are missing" if self._resyncs and self._is_after_hole(packet) else None

    def _is_after_hole(self, packet: "Packet[Any]") -> bool:
        """Whether both bytes and time were passed over. Frames are stored out of order, but for keyframes."""
        in_order = self._format == "flv"
        if packet.pos is None or (stamp := packet.dts if in_order else packet.pts) is None:
            return False
        seconds, due_at, latest = float(stamp * packet.time_base), self._due_at, self._latest
        self._due_at, self._latest = packet.pos + packet.size + _SLACK_BYTES, max(latest, seconds)
        frames = _HOLE_FRAMES + (0 if in_order or packet.is_keyframe else _MOST_REORDERED)
        return due_at is not None and packet.pos > due_at and seconds - latest > frames * self._step

    def at_end(self) -> str | None:
        """What is wrong after the last packet, if anything."""
        if self._format in ("mov", "avi"):
            indexed = sum(entry.size > 0 for entry in self._video.index_entries)
            if self._packets < indexed:
                return f"it should have {indexed:,} frames"
        if self._format in _SLACK_SECONDS:
            slack = max(_SLACK_SECONDS[self._format], _HOLE_FRAMES * self._step)
            if self._reached < (promised := self._promised_seconds()) - slack:
                return f"it should last {promised:.2f} s"
        if self._path and self._path.is_file():
            with self._path.open("rb") as file:
                if _is_cut(file, self._format, self._path.stat().st_size):
                    return "it is cut off"
        return None

    def _promised_seconds(self) -> float:
        if self._format == "avi":  # FFmpeg shortens the duration to fit the file
            return float(self._video.frames % _UNKNOWN_AVI_FRAMES * (self._video.time_base or 0))
        return (self._container.duration or 0) / time_base


def _is_cut(file: IO[bytes], format: str, size: int) -> bool:
    """Whether the file ends inside one of its container's outermost parts."""
    head = file.read(1024)
    if format == "mpegts":  # packets of one length, which begin with G, after a time code in M2TS
        return any(head[start::step][:4] == b"GGGG" and size % step for start, step in ((0, 188), (4, 192)))
    if format == "avi":
        return size < int.from_bytes(head[4:8], "little") + 8 < 2**32 - 1
    if format == "matroska" and 0 <= (at := head.find(b"\x18\x53\x80\x67")) < len(head) - 12:  # the segment
        width = 9 - head[at + 4].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[at + 4 : at + 4 + width]) & unknown
        return length != unknown and at + 4 + width + length > size
    at = 0
    while format == "mov" and at + 8 <= size:
        file.seek(at)
        box = file.read(16)
        length = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
        if length < 8 or at + length > size:
            return length >= 8 and box[4:8] in (b"moof", b"mdat")
        at += length
    return False
