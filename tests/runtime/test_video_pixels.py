"""Video of more than 8 bits, and every video case of ../shared/inputs."""

import io
import json
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc
from PIL import Image

import fsod_deploy as fd
from fsod_deploy.data import read_image
from fsod_deploy.runtime import VideoReader, is_video, video_source
from tests.runtime.videos import Reader, http_server, number_of, packet_places, write_video
from tests.support import SHARED, shared

BT2020 = 9  # as a colour space
CASES = [
    file.parent.name
    for file in sorted(SHARED.glob("inputs/*/expected.json"))
    if "video" in json.loads(file.read_bytes())
]


class Keeper(Reader):
    def __init__(self, levels=None):
        self.seen, self.levels = [], levels

    def _levels(self):
        return self.levels

    def _detect(self, images, threshold):
        self.seen += images
        return super()._detect([np.zeros((9, 64, 3))] * len(images), threshold)


def seen_in(path, levels=None):
    fd.predict(keeper := Keeper(levels), path)
    return np.int32(keeper.seen)


def write_frames(path, frames, codec, options=None, **tags):
    with av.open(str(path), "w", container_options={"strict": "-1"}) as container:
        stream = container.add_stream(codec, 25, options)
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = frames[0].width, frames[0].height, frames[0].format.name
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for frame in frames:
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("case", CASES or ["any"])
def test_a_case_is_seen_as_expected(case):
    folder = shared("inputs", case)
    expected = json.loads((folder / "expected.json").read_bytes())
    seen, reference = seen_in(folder / expected["video"]), Image.open(folder / expected["reference"]).convert("RGB")
    assert len(seen) == expected["frames"]
    assert np.abs(seen[0] - np.asarray(reference)).mean() <= expected.get("within", 4)


@pytest.mark.parametrize(("name", "codec", "code"), [("a.DAV", "h264", 8), ("download", "hevc", 12)])
def test_a_dahua_recording_is_a_video(name, codec, code, tmp_path):
    raw, content = write_video(tmp_path / f"a.{codec}", 6, codec), b""
    for number, (at, size) in enumerate(packet_places(raw)):
        length, kind = (24 + 8 + size + 8).to_bytes(4, "little"), b"\xfc" if number else b"\xfd"
        times = number.to_bytes(4, "little") + length + bytes([0, 0, 0x42, 0x60]) + bytes([40 * number, 0])
        format = bytes([8, 0, 0x80, 0, 8, 6, 0x81, 0, code, 25])
        content += b"DHAV" + kind + bytes(3) + times + format + raw.read_bytes()[at : at + size] + b"dhav" + length
    (tmp_path / name).write_bytes(content)
    assert is_video(str(tmp_path / name))
    assert [number_of(one) for one in seen_in(tmp_path / name)] == list(range(6))


def warming(format):
    """Three frames in which only the last has a hot spot, and their values."""
    values = np.stack([300 + np.arange(30 * 50, dtype=np.uint16).reshape(30, 50) // 10] * 3)
    values[2, 5:9, 5:9] = 900
    if format == "gbrp16le":
        return [
            av.VideoFrame.from_ndarray(np.dstack([one] * 3), "rgb48le").reformat(format=format) for one in values
        ], values
    kind = np.float32 if "f" in format else np.uint16
    return [av.VideoFrame.from_ndarray(one.astype(kind), format) for one in values], values


def as_picture(values, levels):
    Image.fromarray(values).save(file := io.BytesIO(), "PNG")
    return np.asarray(read_image(file.getvalue(), levels=levels)[0])


@pytest.mark.parametrize("levels", [None, (350.0, 400.0)])
@pytest.mark.parametrize(
    ("name", "codec", "format"),
    [
        ("a.mkv", "ffv1", "gray16le"),
        ("a.avi", "ffv1", "gray12le"),
        ("a.mov", "png", "gray16be"),
        ("a.y4m", "rawvideo", "gray10le"),
        ("a.nut", "rawvideo", "gray14be"),
        ("a.mkv", "ffv1", "gbrp16le"),
    ],
)
def test_deep_frames_look_like_pictures_of_one_range(name, codec, format, levels, tmp_path):
    frames, values = warming(format)
    seen = seen_in(write_frames(tmp_path / name, frames, codec), levels)
    np.testing.assert_array_equal(seen, [as_picture(one, levels or (300, 900)) for one in values])


def test_a_deep_stream_keeps_the_range_of_its_first_frame(tmp_path):
    frames, values = warming("gray16le")
    content = write_frames(tmp_path / "a.y4m", frames, "rawvideo").read_bytes()

    def answer(request):
        request.send_response(200)
        request.end_headers()
        request.wfile.write(content)

    seen = []
    with http_server(answer) as host, pytest.raises(fd.VideoError, match="was lost"):
        seen.extend(Keeper().predict_video(f"http://{host}/a.y4m", reconnect=0))
    np.testing.assert_array_equal(seen[-1].image, as_picture(values[2], (300, 449)))


def test_deep_frames_are_made_square(tmp_path):
    path = write_frames(tmp_path / "a.mov", warming("gray16be")[0], "png", sample_aspect_ratio=Fraction(2))
    with VideoReader(video_source(path)) as reader:
        assert {one.image.shape for one in reader} == {(30, 100, 3)}


def hdr_signal(light, transfer):
    """ITU-R BT.2100, from display light to the signal. 1 is a white of 203 nits."""
    nits = 203 * light @ np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]).T
    if transfer == ColorTrc.SMPTE2084:
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    scene = nits / 1000 * (nits / 1000 @ [[0.2627], [0.678], [0.0593]]) ** (-0.2 / 1.2)
    return np.where(scene <= 1 / 12, (3 * scene) ** 0.5, 0.17883277 * np.log(abs(12 * scene - 0.28466892)) + 0.55991073)


@pytest.mark.parametrize("transfer", [ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084])
@pytest.mark.parametrize(
    ("name", "codec", "format", "range"),
    [
        ("a.mov", "hevc", "yuv420p10le", ColorRange.MPEG),
        ("a.ts", "h264", "yuv420p", ColorRange.MPEG),
        ("a.mkv", "ffv1", "yuv444p12le", ColorRange.JPEG),
    ],
)
def test_hdr_has_its_colours_and_keeps_highlights_apart(name, codec, format, range, transfer, tmp_path):
    colours = np.array([[25] * 3, [110] * 3, [200, 60, 50], [60, 160, 180], [205, 180, 70], [255] * 3, [400] * 3])
    bars = np.tile(hdr_signal((colours / 255) ** 2.4, transfer).repeat(16, axis=0), (32, 1, 1))
    frame = av.VideoFrame.from_ndarray((65535 * bars).round().astype(np.uint16), "rgb48le")
    frame = frame.reformat(format=format, dst_colorspace=BT2020, dst_color_range=range)
    frame.color_trc, frame.color_primaries = transfer, ColorPrimaries.BT2020
    tags = {"color_trc": transfer, "color_primaries": ColorPrimaries.BT2020, "colorspace": BT2020, "color_range": range}
    path = write_frames(tmp_path / name, [frame] * 3, codec, {"crf": "5", "x265-params": "log-level=none"}, **tags)
    seen = seen_in(path)[0, 16, 8::16]
    assert np.abs(seen[:5] - colours[:5]).mean() < 4  # a level of PQ in 8 bits is about two of these
    assert 235 < seen[5].mean() < seen[6].mean() - 5
