"""DALI's pipeline is the same on a CPU and on a GPU, so most of these need no GPU."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import fsod_deploy
from fsod_deploy import ImageError
from fsod_deploy.data import generated_images
from fsod_deploy.export import decoding_gate, rebuilding
from fsod_deploy.runtime import exported, gpu_decoding, read_task
from fsod_deploy.runtime.gpu_decoding import GpuDecoder, gpu_decoder_here, plain_jpeg
from fsod_deploy.runtime.hardware import Gpu
from fsod_deploy.runtime.preprocessing import Canvas, Prefetched, preprocess
from fsod_deploy.runtime.sessions import onnx_session
from fsod_deploy.serving.server import staging
from tests.data.support import logged
from tests.export.toy import DECODING, encode, export_toy, halves, stage_toy
from tests.serving.support import free_server, metric

needs_dali = pytest.mark.skipif(not (find_spec("nvidia") and find_spec("nvidia.dali")), reason="needs the extra `dali`")
on_both = pytest.mark.parametrize("gpu", [None, pytest.param(0, marks=pytest.mark.gpu)])
CANVAS = Canvas(300, 350, "inside", "bilinear", multiple=32)
PHOTO = Image.open(io.BytesIO(generated_images(1)[0])).resize((481, 333))
PAPER = "DALI on paper"


def saved(image=PHOTO, format="JPEG", orientation=1, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(file := io.BytesIO(), format, exif=exif, **options)
    return file.getvalue()


def assert_close(found, expected):
    assert (found.size, found.original, found.pixels.shape) == (expected.size, expected.original, expected.pixels.shape)
    assert np.abs(found.pixels - expected.pixels.astype(int)).mean() < 1.5  # a shift of one pixel gives over 3


@needs_dali
@on_both
@pytest.mark.parametrize("canvas", [CANVAS, Canvas(512, 384, "stretch", "bicubic"), replace(CANVAS, fit="turn")])
def test_every_orientation_gives_the_cpus_canvas_from_any_thread(gpu, canvas):
    images = [saved(orientation=each) for each in range(1, 9)] + [saved(PHOTO.convert("L")), saved(subsampling=0)]
    with ThreadPoolExecutor(3) as pool:
        for image, found in zip(images, pool.map(GpuDecoder(canvas, gpu).decode, images), strict=True):
            assert_close(found, preprocess(image, canvas))


OTHERS = {
    "png": saved(format="PNG"),
    "progressive": saved(progressive=True),
    "cmyk": saved(PHOTO.convert("CMYK")),
    "rgb": saved(keep_rgb=True),
    "array": np.asarray(PHOTO),
}


@pytest.mark.parametrize("source", [*OTHERS.values(), saved()[:2000], b"\xff\xd9", "absent.jpg"], ids=lambda _: "")
def test_only_a_whole_plain_jpeg_is_for_the_gpu(source):
    assert plain_jpeg(source) is None


def test_a_file_is_taken_unless_it_is_very_large(tmp_path, monkeypatch):
    (path := tmp_path / "a.jpg").write_bytes(saved())
    assert plain_jpeg(path) == plain_jpeg(saved()) == saved()
    monkeypatch.setattr(gpu_decoding, "_MOST_PIXELS", 1000)
    assert plain_jpeg(path) is None


@needs_dali
@on_both
def test_the_cpu_decodes_the_others_and_refuses_what_is_damaged(gpu):
    decoder = GpuDecoder(CANVAS, gpu)
    for source in OTHERS.values():
        np.testing.assert_array_equal(decoder(source).pixels, preprocess(source, CANVAS).pixels)
    bad_table = saved().replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xff")
    for damaged in (saved()[:2000], bad_table):
        with pytest.raises(ImageError, match="cannot be read"):
            decoder(damaged)
    assert_close(decoder(saved()), preprocess(saved(), CANVAS))
    assert decoder.decoded == 1


def test_an_image_that_dali_fails_on_is_decoded_by_the_cpu_with_a_warning(monkeypatch):
    class Failing:
        def run(self, **_):
            raise RuntimeError("out of memory")

    monkeypatch.setattr(GpuDecoder, "_pipeline", lambda _: Failing())
    with logged() as messages:
        np.testing.assert_array_equal(GpuDecoder(CANVAS, 0)(saved()).pixels, preprocess(saved(), CANVAS).pixels)
    assert messages == ["The CPU decoded an image, as DALI could not: out of memory"]


def test_there_is_no_decoder_without_a_gpu_or_without_dali(monkeypatch):
    monkeypatch.setattr(gpu_decoding, "find_gpu", lambda _: None)
    assert gpu_decoder_here(0) is None
    monkeypatch.setattr(gpu_decoding, "find_gpu", lambda _: Gpu("Test GPU", "9.0"))
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert gpu_decoder_here(0) is None


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(6):
        (folder / f"{number}.jpg").write_bytes(encode(halves((250 - 9 * number, 0, 0)), "JPEG"))
    return folder


@pytest.fixture
def paper_gpu(monkeypatch):
    """The graphs pass for being on a GPU. Its decoder gives the CPU's pixels, after the class's `change`."""

    class Decoder:
        change, calls = staticmethod(lambda pixels: pixels), 0

        def __init__(self, canvas, gpu):
            self._canvas = canvas

        def decode(self, source):
            Decoder.calls += not isinstance(source, Prefetched)
            prepared = preprocess(source, self._canvas)
            return replace(prepared, pixels=self.change(prepared.pixels))

        __call__ = decode

    def open_graph(*arguments, real=exported.open_graph):
        session = real(*arguments[:2], "cpu")
        session.device, session._bound = (
            "cuda",
            lambda inputs, _: onnx_session.OnnxSession._bound(session, inputs, "cpu"),
        )
        return session

    monkeypatch.setattr(exported, "open_graph", open_graph)
    for module in (exported, decoding_gate, rebuilding):
        monkeypatch.setattr(module, "gpu_decoder_here", lambda _: PAPER)
    for module in (exported, decoding_gate):
        monkeypatch.setattr(module, "GpuDecoder", Decoder)
    return Decoder


def rebuild(repository, folder):
    return list(rebuilding.rebuild(repository, repository, "onnx", None, None, folder))


def test_the_gpu_decodes_only_after_the_gate_and_only_on_that_machine(tmp_path, photos, paper_gpu, monkeypatch):
    def decodes_there():
        before = paper_gpu.calls
        with fsod_deploy.load(repository / "toy") as toy, fsod_deploy.load_tasks(repository, "toy") as group:
            assert len(list(fsod_deploy.predict(toy, photos))) == 6
            assert len(group.predict(photos / "0.jpg")["toy"]) == 2
        return paper_gpu.calls - before

    export_toy(repository := tmp_path / "repo")
    assert (decodes_there(), rebuild(repository, None)) == (0, [])
    (built,) = rebuild(repository, photos)
    assert built.figures["parity"]["gpu_decoding"]["images"] == 6
    assert (read_task(repository / "toy").gpu_decoder, decodes_there(), rebuild(repository, photos)) == (PAPER, 7, [])
    monkeypatch.setattr(exported, "gpu_decoder_here", lambda _: "another DALI")
    with logged() as messages:
        assert decodes_there() == 0
    assert f"toy decodes on the CPU. It was checked with {PAPER}" in messages[0]


def test_an_export_meets_that_gate_too(tiny_run, tmp_path, photos, paper_gpu):
    fsod_deploy.export(tiny_run, tmp_path / "repo", name="task", images=photos, device="cpu")
    assert read_task(tmp_path / "repo" / "task").gpu_decoder == PAPER


def out_of_memory(_):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize(
    ("change", "count", "reason"),
    [
        (lambda pixels: pixels[..., ::-1].copy(), 6, "answers differ"),
        (out_of_memory, 6, "fails"),
        (np.copy, 4, "takes 5"),
    ],
)
def test_a_task_that_fails_the_gate_says_so_and_keeps_the_cpu(tmp_path, photos, paper_gpu, change, count, reason):
    export_toy(tmp_path / "repo")
    paper_gpu.change = staticmethod(change)
    for path in sorted(photos.iterdir())[count:]:
        path.unlink()
    with logged() as messages:
        rebuild(tmp_path / "repo", photos)
    assert read_task(tmp_path / "repo" / "toy").gpu_decoder is None
    assert [message for message in messages if message.startswith("The CPU will decode") and reason in message]


def test_a_task_that_slices_keeps_the_cpu(tmp_path, photos, paper_gpu):
    export_toy(tmp_path / "repo", decoding=replace(DECODING, slice=48))
    rebuild(tmp_path / "repo", photos)
    assert (read_task(tmp_path / "repo" / "toy").gpu_decoder, paper_gpu.calls) == (None, 0)


@needs_dali
@on_both
def test_a_server_decodes_with_dali_for_the_tasks_that_have_passed(tmp_path, photos, gpu, monkeypatch):
    repository, jpeg = tmp_path / "repo", (photos / "0.jpg").read_bytes()
    if gpu is None:
        monkeypatch.setattr(staging, "_is_gpu", lambda _: True)
        monkeypatch.setattr(staging, "_DECODER", {"gpu": None})
        monkeypatch.setattr(exported, "gpu_decoder_here", lambda _: PAPER)
        with stage_toy(repository) as task:
            task.commit({"parity": {"gpu_decoding": {"decoder": PAPER}}})
    else:
        export_toy(repository)
        rebuild(repository, photos)
    export_toy(repository, "unchecked")
    with free_server(repository) as server, fsod_deploy.load_tasks(server.grpc_url) as both:
        for image in (jpeg, encode(halves())):
            found = both.predict(image)
            np.testing.assert_allclose(found["toy"].scores, found["unchecked"].scores, atol=0.01)
        with pytest.raises(ImageError):
            both.predict(jpeg[:700])
        assert metric(server, "fsod_gpu_decoded_images_total") == 1
