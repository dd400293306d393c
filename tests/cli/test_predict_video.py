import json
import re
import signal
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

import fsod_deploy as fd
from tests.export.toy import export_toy, halves
from tests.runtime.videos import FASTSTART, Reader, camera, endless, number_of, numbered, packet_places, write_video
from tests.support import run_cli


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    export_toy(repository := tmp_path_factory.mktemp("repository"))
    return repository / "toy"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def played(path):
    """Each frame's time and pixels."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        frames = list(container.decode(stream))
        return [frame.time for frame in frames], [frame.to_ndarray(format="rgb24") for frame in frames]


def test_a_video_has_a_row_per_frame_among_the_images_rows(toy):
    Image.fromarray(halves()).save("a.png")
    write_video("clip.mkv", [halves()] * 5, "ffv1")
    printed = run_cli("predict", toy, "a.png", "clip.mkv", "a.png", "--every", 2, "--json").stdout
    image, *frames, again = rows = json.loads(printed)
    assert (list(image), again) == (["image", "detections"], image)
    assert frames == [image | {"image": "clip.mkv", "frame": n, "time": n / 25} for n in (0, 2, 4)]
    assert printed == json.dumps(rows, indent=2) + "\n"
    assert "clip.mkv, frame 4 at 0.16 s: " in run_cli("predict", toy, "clip.mkv").stdout
    together = json.loads(run_cli("predict", toy.parent, "clip.mkv", "--task", "toy", "--json").stdout)
    assert together[4]["detections"] == [one | {"task": "toy"} for one in image["detections"]]


def test_a_run_answers_for_a_video_whatever_its_name(tiny_run, tmp_path):
    write_video(tmp_path / "clip.mp4", 2).rename("download")
    assert [one.frame for one in fd.predict(tiny_run.path, "download")] == [0, 1]


def test_frames_that_are_handed_over_are_not_kept():
    given = []
    assert fd.predict(Reader(), write_video("clip.mp4", 3), on_result=given.append) == []
    assert [one.detections.labels for one in given] == [("0",), ("1",), ("2",)]


def test_the_drawing_is_upright_and_keeps_the_timing(tmp_path):
    stored = [np.rot90(numbered(number), -1) for number in range(6)]
    times = [0, 40, 100, 900, 940, 2000]
    write_video("clip.mov", stored, times=times, prepare=lambda stream: stream.set_display_rotation(90))
    fd.predict(Reader(), "clip.mov", draw="drawn", every=2)
    seconds, frames = played("drawn/clip.mov.mp4")
    assert (seconds, [number_of(one) for one in frames]) == (pytest.approx([0, 0.1, 0.94]), [0, 2, 4])
    red, green, _ = frames[0][20:, :30].reshape(-1, 3).T.astype(int)
    assert (red - green).max() > 100
    assert [path.name for path in (tmp_path / "drawn").iterdir()] == ["clip.mov.mp4"]


def test_the_drawing_keeps_colours_and_length_at_an_odd_size(toy):
    write_video("odd.mkv", [halves(height=63, width=95)] * 10, "ffv1")
    fd.predict(toy, "odd.mkv", draw="drawn", every=5, threshold=1)
    assert np.abs(played("drawn/odd.mkv.mp4")[1][1][30, [20, 70]] - np.int32([[255, 0, 0], [0, 204, 0]])).max() < 8
    with av.open("drawn/odd.mkv.mp4") as container:
        assert (container.duration, container.streams.video[0].codec_context.width) == (400_000, 96)


def test_drawings_replace_only_drawings(toy, tmp_path):
    for folder in ("a", "b", "mine"):
        (tmp_path / folder).mkdir()
        before = write_video(tmp_path / folder / "clip.mp4", 2).read_bytes()
    codes = [run_cli("predict", toy, "a/clip.mp4", "--draw", one).exit_code for one in ("a", "mine", "out", "out")]
    assert (codes, (tmp_path / "mine/clip.mp4").read_bytes()) == ([1, 1, 0, 0], before)
    run_cli("predict", toy, "a/clip.mp4", "b/clip.mp4", "--draw", "both")
    assert [len(played(f"both/{folder}/clip.mp4")[0]) for folder in "ab"] == [2, 2]


def test_a_damaged_video_gives_its_frames_so_far_and_status_1(toy, tmp_path):
    whole = write_video(tmp_path / "whole.mp4", **FASTSTART)
    (tmp_path / "cut.mp4").write_bytes(whole.read_bytes()[: packet_places(whole)[20][0]])
    result = run_cli("predict", toy, "cut.mp4", "absent.mp4", "whole.mp4", "--json", "--draw", "drawn")
    assert (result.exit_code, [row["frame"] for row in json.loads(result.stdout)]) == (1, [*range(20), *range(30)])
    assert "cut.mp4 is damaged: stopped after frame 19, at 0.76 s" in result.stderr
    assert {path.name: len(played(path)[0]) for path in tmp_path.glob("drawn/*")} == {"cut.mp4": 20, "whole.mp4": 30}
    with pytest.raises(fd.VideoError):
        fd.predict(toy, "cut.mp4")


def test_a_folder_still_stands_for_its_images(toy, tmp_path):
    write_video("clip.mp4", 2)
    Image.fromarray(halves()).save("a.png")
    result = run_cli("predict", toy, ".", "--json")
    assert [row["image"] for row in json.loads(result.stdout)] == ["a.png"]
    assert "Name its videos, such as clip.mp4" in result.stderr


def test_what_cannot_work_is_refused_without_the_password(toy):
    with camera() as host:
        url = f"rtsp://me:s3cret@{host}/1"
        for words in ((toy, url, "a.png"), (toy, url, "--results", "r.json"), (url, toy), (toy, f"x{url}")):
            result = run_cli("predict", *words)
            assert result.exit_code == (1 if words[1] == f"x{url}" else 2)
            assert "s3cret" not in result.output


def test_ctrl_c_waits_for_the_frame_in_hand_and_fails_a_file():
    given = []

    def interrupted(prediction):
        if prediction.frame == 3:
            signal.raise_signal(signal.SIGINT)
        given.append(prediction)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fd.predict(Reader(), write_video("clip.mp4"), draw="drawn", on_result=interrupted)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(given) == len(played("drawn/clip.mp4")[0]) == 4


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_an_unfinished_drawing_leaves_a_whole_one_alone(stop, toy, monkeypatch):
    fd.predict(toy, write_video("clip.mp4"), draw="drawn")
    monkeypatch.setattr("fsod_deploy.cli.predict._print", lambda one: one.frame == 3 and signal.raise_signal(stop))
    before = signal.signal(stop, signal.SIG_DFL)
    try:
        stopped = run_cli("predict", toy, "clip.mp4", "--draw", "drawn")
        signal.signal(stop, signal.SIG_IGN)  # as under nohup
        assert (stopped.exit_code, run_cli("predict", toy, "clip.mp4").exit_code) == (1, 0)
    finally:
        signal.signal(stop, before)
    assert [len(played(f"drawn/{name}.mp4")[0]) for name in ("clip", "clip-unfinished")] == [30, 4]


def test_a_drawing_shortens_a_pause_that_mp4_cannot_hold():
    fd.predict(Reader(), write_video("clip.mkv", 3, times=[0, 90_000_000, 90_000_040]), draw="drawn")
    assert played("drawn/clip.mkv.mp4")[0] == pytest.approx([0, 3600, 3600.04])


def stopped_recording(toy, stop, enough):
    """Sends `stop` once a row's time is `enough` after the first's. Returns the process, its stdout and its stderr."""
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); sys.modules['torch'] = None\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL); from fsod_deploy.cli import main; main()"
    )
    with camera(endless()) as host:
        words = "predict", toy, f"http://me:s3cret@{host}/s3cret/video?p=s3cret", "--json", "--draw", "drawn"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", code, *words], **pipes) as process:
            printed, times = "", []
            for line in process.stdout:
                printed += line
                times += map(float, re.findall('"time": (.*),', line))
                if times and times[-1] - times[0] > enough:
                    break
            process.send_signal(stop)
            return process, printed + process.stdout.read(), process.stderr.read()


def test_a_recording_plays_after_its_process_was_killed(toy, tmp_path):
    stopped_recording(toy, signal.SIGKILL, 3)
    (drawn,) = (tmp_path / "drawn").iterdir()
    assert played(drawn)[0][-1] > 0.5


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stream_ends_cleanly(stop, toy, tmp_path):
    process, printed, said = stopped_recording(toy, stop, 0.2)
    rows, (drawn,) = json.loads(printed), (tmp_path / "drawn").iterdir()
    assert process.returncode == 0
    assert played(drawn)[0] == pytest.approx([row["time"] - rows[0]["time"] for row in rows], abs=1e-3)
    assert rows[-1]["dropped"] == rows[-1]["frame"] + 1 - len(rows)
    assert "frames to keep up" in said
    assert "s3cret" not in printed + said + drawn.name
