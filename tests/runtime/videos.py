"""Generated videos whose frames show their own number, and a camera on this machine."""

import io
import ssl
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
from PIL import Image

import fsod_deploy as fd

FASTSTART = {"movflags": "+faststart"}


def numbered(number):
    """Eight bars along the top hold its bits. The noise below makes each frame take some bytes."""
    pixels = np.random.default_rng(number).integers(96, 160, (48, 64, 3), np.uint8)
    pixels[:16] = 255 * np.unpackbits(np.uint8([number % 256])).repeat(8)[:, None]
    return pixels


def number_of(pixels):
    return int(np.packbits(pixels[8, 4:64:8, 1] > 127)[0])


def write_video(path, frames=30, codec="h264", *, times=None, prepare=None, sound=0, **container_options):
    """`frames` is a count or the pixels, `times` are in milliseconds, and `sound` in seconds."""
    frames = [numbered(number) for number in range(frames)] if isinstance(frames, int) else frames
    with av.open(f"file:{path}", "w", container_options=container_options) as container:
        stream = container.add_stream(codec, 25, {"g": "10", "sc_threshold": "0", "b_strategy": "0"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = {"mjpeg": "yuvj420p", "ffv1": "bgr0"}.get(codec, "yuv420p")
        if times:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        if sound:
            audio = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode(None)])
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = (times[number], Fraction(1, 1000)) if times else (number, Fraction(1, 25))
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def packet_places(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


class Reader(fd.Detector):
    """Finds one box, whose label is the frame's number."""

    classes = ("number",)

    def _detect(self, images, threshold):
        box = np.float32([[4, 36, 30, 46]])
        return [fd.Detections(box, np.float32([0.5]), np.int32([0]), (str(number_of(one)),)) for one in images]

    def close(self):
        pass


def decoding_threads():
    return [thread for thread in threading.enumerate() if thread.name == "fsod-deploy video"]


def until_error(source, **options):
    frames = []
    with pytest.raises(fd.VideoError) as raised:
        frames.extend(Reader().predict_video(source, **options))
    return frames, raised.value


def tls_context(certificate):
    certificate.configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    return context


@contextmanager
def http_server(answer, certificate=None):
    """Yields its HOST:PORT. `answer` gets each request's handler. With a certificate of trustme, it speaks TLS."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                answer(self)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            server.socket = tls_context(certificate).wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def camera(*connections):
    """MJPEG over HTTP. Each connection is the numbers of its frames, and any after the last is refused."""
    remaining = list(connections)

    def answer(request):
        if not remaining:
            return request.send_error(401)
        request.send_response(200)
        request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        request.end_headers()
        for number in remaining.pop(0):
            Image.fromarray(numbered(number)).save(file := io.BytesIO(), "JPEG")
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {file.tell()}\r\n\r\n"
            request.wfile.write(head.encode() + file.getvalue() + b"\r\n")
        return None

    return http_server(answer)


def endless(pause=0.005):
    waiting = threading.Event()
    for number in range(100_000):
        yield number
        waiting.wait(pause)
