"""Noticing that a part of a video file is missing. FFmpeg passes over a hole, and takes a cut for the end.

These look like a whole recording, and are not noticed: changed or missing bytes after which all still decodes; a TS
or MPG file that lacks everything up to a keyframe; a hole of a few kilobytes, or of under 5% of a WMV file; and a cut
in a file that states no length. MPEG-1 and MPEG-2 in an MPG file have a fixed rate, so there a pause counts as a hole.
"""

import math
import re
from collections import deque
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import av
from av.container import InputContainer

# These state their duration, to within so many seconds. That of the others is estimated from what is there.
_SLACK_SECONDS = {"matroska": 0.2, "flv": 0.2, "avi": 1.0, "asf": 1.0, "mxf": 1.0}
# These go on after a hole. So many bytes between two frames may be their own: tables, padding and the like.
_SLACK_BYTES = {"matroska": 256, "flv": 256, "mpegts": 2048, "mpeg": 4096, "asf": 4096, "mxf": 4096, "ogg": 8192}
_HEADER_SHARE = 1 / 8  # each packet adds this share of that, and of its own size if it is stored in pieces
_LATE_SOUND_BYTES = 4096  # in MPEG's containers, a track's packet is given out only when its next one begins
_HOLE_FRAMES = 2.5
_MPEG_JITTER_SECONDS = 0.2  # only some of its frames have a time, and the others' is guessed
_PARSER_DELAY = 2  # packets by which the mark of a jump may come early
_NEAR_PACKETS = 8  # within which the signs of one hole lie
_UNKNOWN_AVI_FRAMES = 2**30  # what FFmpeg writes to a pipe, where it cannot go back
_TS_PACKET_BYTES = (188, 192, 204)
# In MPEG's codecs, zeros may pad a frame up to the next start code. A frame itself cannot hold so many.
_ZEROED = re.compile(bytes(64) + rb"[^\0\x01]")


class _Step(NamedTuple):
    """From one packet of the video to the next."""

    skipped_bytes: float
    seconds: float


class Completeness:
    """Judges a file by its packets, of all its streams. A pause alone is no hole, as frame rates may vary."""

    def __init__(self, container: InputContainer, video: av.VideoStream, rate: Fraction, path: Path | None) -> None:
        self._container, self._video, self._rate = container, video, float(rate)
        self._format, self._codec = container.format.name.partition(",")[0], video.codec_context.name
        self._hole_seconds = max(_HOLE_FRAMES / float(rate), _MPEG_JITTER_SECONDS * (self._format == "mpeg"))
        self._duration = _stated_duration(path) if path and self._format == "asf" else container.duration
        self._packets = self._since_jump = 0
        self._reached, self._latest = 0.0, math.inf  # seconds
        self._steps: deque[_Step] = deque(maxlen=_NEAR_PACKETS)
        self._first_at: int | None = None
        self._due_at = 0  # where the next packet would lie if the container had no bytes of its own
        self._header_bytes = self._usual_bytes = 0.0

    def add(self, packet: "av.Packet[Any]") -> str | None:
        """What is wrong at this packet, if anything."""
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            self._reached = max(self._reached, float((stamp + (packet.duration or 0)) * packet.time_base))
        problem = self._add_frame(packet) if packet.stream is self._video else None
        self._due_at += packet.size
        in_pieces = self._format not in ("matroska", "flv")
        self._header_bytes += _HEADER_SHARE * (_SLACK_BYTES.get(self._format, 0) + packet.size * in_pieces)
        return problem

    def _add_frame(self, packet: "av.Packet[Any]") -> str | None:
        self._packets += 1
        if self._format == "mpegts":  # its counters also jump where two recordings were joined, before a keyframe
            self._since_jump = (
                0 if packet.is_keyframe else self._since_jump + (packet.is_corrupt or self._since_jump > 0)
            )
            if self._since_jump > _PARSER_DELAY:
                return "frames are missing"
        elif packet.is_corrupt:
            return "a frame is incomplete"
        in_band = self._format in ("h264", "hevc", "mpegvideo", "mpeg")
        if in_band and _ZEROED.search(bytes(packet)):
            return "a part of it is zeros"
        return "frames are missing" if self._format in _SLACK_BYTES and self._is_after_hole(packet) else None

    def _is_after_hole(self, packet: "av.Packet[Any]") -> bool:
        """Whether time was passed over, and there is a second sign."""
        step = self._step_to(packet)
        if len(self._steps) == self._steps.maxlen:
            self._usual_bytes = max(self._usual_bytes, self._steps[0].skipped_bytes)
        self._steps.append(step)
        longest = max(one.seconds for one in self._steps)
        if longest <= self._hole_seconds:
            return False
        has_one_rate = self._format == "mpeg" and self._codec in ("mpeg1video", "mpeg2video")
        if step.seconds > self._hole_seconds and not packet.is_keyframe and (has_one_rate or self._since_jump):
            return True
        if self._duration and self._duration != self._container.duration:  # the file is too short for it
            return True
        has_alpha = "alpha_mode" in map(str.lower, self._video.metadata)  # which lies beside the packets
        late = _LATE_SOUND_BYTES * len(self._container.streams.audio) * self._format.startswith("mpeg")
        padding = self._usual_bytes * longest * self._rate  # at a constant bit rate, it goes on through a pause
        slack = max(_SLACK_BYTES[self._format] + late, 2 * padding)
        return not has_alpha and any(one.skipped_bytes > slack for one in self._steps)

    def _step_to(self, packet: "av.Packet[Any]") -> _Step:
        skipped, seconds = 0.0, 0.0
        if packet.pos is not None:
            if self._first_at is None:
                self._first_at = self._due_at = packet.pos
            skipped = packet.pos - self._due_at - self._header_bytes
            if packet.pos >= self._due_at:  # else it comes late, after sound that lies behind it
                self._due_at, self._header_bytes = packet.pos, 0.0
        if packet.dts is not None:
            now = float(packet.dts * packet.time_base)
            seconds, self._latest = now - self._latest, now
        return _Step(skipped, seconds)

    def at_end(self) -> str | None:
        """What is wrong after the last packet, if anything."""
        if self._format in ("mov", "avi"):
            indexed = sum(entry.size > 0 for entry in self._video.index_entries)
            if self._packets < indexed:
                return f"it should have {indexed:,} frames"
        if self._format in _SLACK_SECONDS:
            slack = max(_SLACK_SECONDS[self._format], self._hole_seconds)
            if self._reached < (promised := self._promised_seconds()) - slack:
                return f"it should last {promised:.2f} s"
        rest = (self._container.size or 0) - (self._first_at or 0)
        if self._format == "mpegts" and rest > 0 and all(rest % size for size in _TS_PACKET_BYTES):
            return "bytes are missing"
        return None

    def _promised_seconds(self) -> float:
        if self._format == "avi":  # FFmpeg shortens the duration to fit the file
            return float(self._video.frames % _UNKNOWN_AVI_FRAMES * (self._video.time_base or 0))
        return (self._duration or 0) / av.time_base


def _stated_duration(path: Path) -> int | None:
    """FFmpeg withholds that of a WMV file whose size is wrong, unless it cannot see the size."""
    with path.open("rb") as file, av.open(SimpleNamespace(read=file.read), "r") as unsized:
        return unsized.duration
