"""Opening a source with FFmpeg, which by itself checks no certificate."""

import errno
import ssl
import warnings
from collections.abc import Generator, Iterator
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit
from urllib.request import urlopen

import av
from av.container import InputContainer

from ...errors import VideoError
from .sources import VideoSource

TIMEOUT_SECONDS = 10.0
# These name further addresses, which FFmpeg opens without the options of the first.
_PLAYLISTS = {"hls", "dash", "concat", "imf"}
_FIXES = {
    "file": "Give a whole copy. An MP4 or MOV that was cut off before its index cannot be read at all.",
    "web": "Check the address, and any user and password.",
    "stream": "Check the address, and any user and password.",
    "camera": "Check that the camera is connected, that you may use it, and that no other program does.",
}
_TLS_FIX = (
    "Over TLS, the certificate must be trusted and name the host in the address. "
    "To trust a camera's own, give its PEM file with --ca-file or in SSL_CERT_FILE."
)
_NO_PROTOCOL = "This build of PyAV lacks that protocol. Relay the stream as udp:// or rtsp://."


class Opening:
    def __init__(self, source: VideoSource) -> None:
        self._source = source
        self._failure: av.FFmpegError | None = None  # of a part of a playlist
        # The FFmpeg in PyAV's wheels looks for the system's certificates where the machine that built it had them.
        self._trusted = source.ca_file or ssl.get_default_verify_paths().cafile
        try:
            self.container = self._open()
            return
        except av.FFmpegError as error:  # its text holds the address, with the password
            cause = self._failure or error
            missing, reason, fix = isinstance(cause, FileNotFoundError), reason_of(cause), self._fix(cause)
        except ValueError:
            missing, reason, fix = False, "this system's FFmpeg cannot open such a source", _FIXES[source.kind]
        if missing and source.kind == "file":
            raise VideoError(f"{source.name} does not exist. Check the path.", path=source.name, missing=True)
        raise VideoError(f"{source.title} cannot be opened as a video ({reason}). {fix}", path=source.name)

    def packets(self, *streams: av.VideoStream) -> Iterator["av.Packet[Any]"]:
        with suppress(IndexError):  # PyAV's, after the last packet, if a stream appeared midway
            for packet in self.container.demux(*streams):
                if self._failure:
                    raise self._failure
                yield packet

    def close(self) -> None:
        with suppress(av.FFmpegError):
            self.container.close()

    def _open(self) -> InputContainer:
        source = self._source
        if source.kind == "file":
            return av.open(source.address)
        if source.kind == "camera":
            return self._connect(source.address, source.format, {"framerate": "30"} if source.format != "v4l2" else {})
        options = {"rtsp_flags": "prefer_tcp", "analyzeduration": "1000000"}
        try:
            formats = ",".join(av.formats_available - _PLAYLISTS)
            return self._connect(source.address, None, options | {"format_whitelist": formats})
        except av.error.ArgumentError:  # its format is not on that list
            if source.kind != "web":
                raise
        options |= {"http_persistent": "0", "http_multiple": "0"}
        return self._connect(self._redirected(source.address), "hls", options, io_open=self._part)

    def _connect(self, address: str, format: str | None, options: dict[str, str], **more: Any) -> InputContainer:
        options = options | {"tls_verify": "1"} | ({"ca_file": self._trusted} if self._trusted else {})
        # Each option is for some protocols only.
        warnings.filterwarnings("ignore", category=av.error.UnusedOptionWarning, module=__name__)
        with av.logging.Capture():  # a program may have turned on FFmpeg's log, which quotes addresses and passwords
            return av.open(address, "r", format, None, options, timeout=TIMEOUT_SECONDS, **more)

    def _part(self, address: str, flags: int, options: dict[str, str]) -> "_Download":
        """A playlist, a segment or a key of HLS. PyAV would print an error that is raised here, with its address."""

        def chunks() -> Generator[bytes, None, None]:
            web_only = {"protocol_whitelist": "http,https,httpproxy,tcp,tls,crypto,data", "raw_packet_size": "32768"}
            try:
                if not self._failure:
                    with self._connect(address, "data", options | web_only) as part:
                        yield from map(bytes, part.demux())
            except av.FFmpegError as error:
                self._failure = error

        return _Download(chunks())

    def _redirected(self, address: str) -> str:
        """A playlist's names are relative to where it really is, which FFmpeg does not tell."""
        with suppress(OSError, ValueError, HTTPException):
            parts = urlsplit(address)
            public = parts._replace(netloc=parts.netloc.rpartition("@")[2])
            context = ssl.create_default_context(cafile=self._trusted)
            with urlopen(public.geturl(), timeout=TIMEOUT_SECONDS, context=context) as answer:
                return answer.url
        return address

    def _fix(self, error: av.FFmpegError) -> str:
        if isinstance(error, av.ProtocolNotFoundError):
            return _NO_PROTOCOL
        in_handshake = error.errno == errno.EIO and self._source.kind in ("web", "stream")
        return _TLS_FIX if in_handshake else _FIXES[self._source.kind]


class _Download:
    """As much of a file as PyAV needs."""

    def __init__(self, chunks: Generator[bytes, None, None]) -> None:
        self._chunks, self._rest, self.close = chunks, b"", chunks.close

    def read(self, size: int) -> bytes:
        chunk = self._rest or next(self._chunks, b"")
        self._rest = chunk[size:]
        return chunk[:size]


def reason_of(error: av.FFmpegError) -> str:
    return f"no answer for {TIMEOUT_SECONDS:g} s" if isinstance(error, av.ExitError) else str(error.strerror)
