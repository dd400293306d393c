import re
import threading
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fsod_deploy as fd
from fsod_deploy.runtime import VideoReader, video_source
from tests.data.support import logged
from tests.export.toy import encode, export_toy, halves
from tests.runtime.videos import (
    FASTSTART,
    Reader,
    camera,
    decoding_threads,
    endless,
    http_server,
    number_of,
    numbered,
    packet_places,
    until_error,
    write_video,
)
from tests.serving.support import eventually

KINDS = {
    "clip.mp4": FASTSTART,
    "fragments.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "clip.mkv": {},
    "clip.webm": {"codec": "libvpx"},
    "clip.avi": {"codec": "mjpeg"},
    "h264.avi": {},
    "clip.flv": {},
    "clip.ts": {},
}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return {name: write_video(folder / name, **options) for name, options in KINDS.items()}


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("every", [1, 7])
def test_frames_come_in_order_with_their_times(name, every, clips):
    frames = list(Reader().predict_video(clips[name], every=every))
    assert [(one.index, one.detections.labels) for one in frames] == [(n, (str(n),)) for n in range(0, 30, every)]
    assert [one.time for one in frames] == pytest.approx(np.arange(0, 30, every) / 25)
    assert not decoding_threads()


@pytest.mark.parametrize("name", ["12:30 été %d.mp4", "uneven.mkv"])
def test_uneven_times_and_a_longer_sound_track_are_no_damage(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(name, 5, times=[500, 540, 560, 2500, 2540], sound=5)
    assert [one.time for one in Reader().predict_video(name)] == pytest.approx([0, 0.04, 0.06, 2, 2.04], abs=2e-3)


def test_a_recording_may_begin_between_keyframes_and_be_joined_to_another(clips, tmp_path):
    whole = clips["clip.ts"].read_bytes()
    (joined := tmp_path / "joined.ts").write_bytes(whole[packet_places(clips["clip.ts"])[4][0] :] + whole)
    frames = list(Reader().predict_video(joined))
    assert [number_of(one.image) for one in frames] == [*range(10, 30), *range(30)]
    assert [one.time for one in frames] == pytest.approx(np.arange(50) / 25)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_upright(turns, mirrored, tmp_path):
    stored = np.rot90(numbered(178)[:, :: -1 if mirrored else 1], -turns)
    write_video(tmp_path / "a.mov", [stored] * 2, prepare=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored))
    frames = list(Reader().predict_video(tmp_path / "a.mov"))
    assert [(one.image.shape, number_of(one.image)) for one in frames] == [((48, 64, 3), 178)] * 2


def test_pixels_are_made_square_before_they_are_turned(tmp_path):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    write_video(tmp_path / "a.mp4", [np.rot90(numbered(178), -1)[:, ::2]], prepare=prepare)
    (frame,) = Reader().predict_video(tmp_path / "a.mp4")
    assert (frame.image.shape, number_of(frame.image)) == ((48, 64, 3), 178)


def test_a_colour_space_that_cannot_be_converted_is_taken_for_the_usual(tmp_path):
    write_video(tmp_path / "a.mp4", 3, prepare=lambda stream: setattr(stream.codec_context, "colorspace", 8))
    assert [number_of(one.image) for one in Reader().predict_video(tmp_path / "a.mp4")] == [0, 1, 2]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(KINDS)), st.integers(12, 18), st.sampled_from([0, 0.3, 0.9]))
def test_a_cut_video_gives_the_frames_so_far_and_says_where(clips, name, packet, share):
    start, size = packet_places(clips[name])[packet]
    cut = clips[name].with_stem("cut")
    cut.write_bytes(clips[name].read_bytes()[: start + int(share * size) + (name == "clip.ts")])
    frames, error = until_error(cut)
    assert packet - 4 <= len(frames) <= packet + 1
    assert [number_of(one.image) for one in frames] == list(range(len(frames)))
    assert (error.frame, error.time) == (frames[-1].index, frames[-1].time)
    assert f"after frame {error.frame}, at {error.time:.2f} s" in str(error)


@pytest.mark.parametrize("name", KINDS)
def test_a_hole_midway_is_noticed(name, clips, tmp_path):
    places, content = packet_places(clips[name]), bytearray(clips[name].read_bytes())
    start, end = places[13][0], places[16][0]
    content[start:end] = bytes(end - start)
    (tmp_path / name).write_bytes(content)
    frames, error = until_error(tmp_path / name)
    assert [number_of(one.image) for one in frames[:10]] == list(range(10))
    assert len(frames) < 30
    assert "is damaged" in str(error)


RESYNCING = {
    "clip.wmv": "wmv2",
    "clip.mpg": "mpeg1video",
    "h264.vob": "h264",
    "clip.ts": "h264",
    "mpeg2.m2ts": "mpeg2video",
    "clip.h264": "h264",
}


@pytest.fixture(scope="module")
def long_clips(tmp_path_factory):
    folder, frames = tmp_path_factory.mktemp("long"), [np.tile(numbered(number), (2, 2, 1)) for number in range(100)]
    fine = {
        "prepare": lambda stream: stream.cctx.options.update(qmax="4" if stream.cctx.codec.name != "libx264" else "30")
    }
    return {name: write_video(folder / name, frames, codec, **fine) for name, codec in RESYNCING.items()}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(RESYNCING)), st.floats(0.2, 0.6), st.floats(0.1, 0.3), st.booleans())
def test_a_hole_is_noticed_where_the_reader_goes_on_after_it(long_clips, name, start, share, zeroed):
    """Raw H.264 and MPG count no packets, so H.264 that was taken out of them shows only if it spoils a frame."""
    content, holed = long_clips[name].read_bytes(), long_clips[name].with_stem("holed")
    at, size = int(start * len(content)), int(share * len(content))
    holed.write_bytes(content[:at] + bytes(size * (zeroed or "h264" in name)) + content[at + size :])
    frames, error = until_error(holed)
    assert [number_of(one.image) for one in frames[:5]] == list(range(5))
    assert "is damaged" in str(error)


@pytest.mark.parametrize("name", ["clip.wmv", "h264.vob", "clip.ts", "mpeg2.m2ts"])
def test_a_pause_is_no_hole_and_keeps_its_length(name, tmp_path):
    times = [40 * number + 90_000 * (number >= 13) + 400 * (number >= 25) for number in range(30)]
    frames = [np.tile(numbered(number), (4, 4, 1)) for number in range(30)]
    rate = Fraction(1, 25)
    write_video(
        tmp_path / name,
        frames,
        RESYNCING[name],
        times=times,
        prepare=lambda s: setattr(s.codec_context, "time_base", rate),
    )
    assert [1000 * one.time for one in Reader().predict_video(tmp_path / name)] == pytest.approx(times, abs=1)


@pytest.mark.parametrize("options", [{"sound": 14}, {"muxrate": "2000000"}])
def test_sound_or_padding_that_goes_on_through_a_pause_is_no_hole(options, tmp_path):
    times = [40 * number + 11_000 * (number >= 23) for number in range(40)]
    write_video(tmp_path / "clip.ts", 40, times=times, **options)
    assert [1000 * one.time for one in Reader().predict_video(tmp_path / "clip.ts")] == pytest.approx(times, abs=1)


def test_recordings_that_were_joined_keep_the_time_between_them(clips, tmp_path):
    later = write_video(tmp_path / "later.ts", output_ts_offset="93")
    later.write_bytes(clips["clip.ts"].read_bytes() + later.read_bytes())
    assert [one.time for one in Reader().predict_video(later)][29:31] == pytest.approx([1.16, 93], abs=0.1)


def test_a_harmless_fault_in_every_frame_is_no_damage(tmp_path):
    """Some encoders of H.265 write a parameter set that is invalid, and that nothing uses."""
    quiet = {"x265-params": "log-level=none:aud=1", "preset": "ultrafast"}
    path = write_video(tmp_path / "a.hevc", 4, "libx265", prepare=lambda stream: stream.cctx.options.update(quiet))
    delimiter = b"\0\0\1\x46\1"
    path.write_bytes(path.read_bytes().replace(delimiter, b"\0\0\1\x44\1\0\1\xff\xff" + delimiter))
    assert [number_of(one.image) for one in Reader().predict_video(path)] == [0, 1, 2, 3]


def test_what_is_no_video_is_explained(clips, tmp_path):
    (tmp_path / "text.mp4").write_text("words")
    (tmp_path / "empty.mkv").touch()
    unindexed = write_video(tmp_path / "unindexed.mp4")
    unindexed.write_bytes(unindexed.read_bytes()[:5000])
    for name in ("text.mp4", "empty.mkv", "unindexed.mp4"):
        assert f"{name} cannot be opened as a video" in str(until_error(tmp_path / name)[1])
    assert until_error(tmp_path / "absent.mp4")[1].missing
    for source, options in ((None, {}), ("a.mp4", {"every": 0}), ("a.mp4", {"reconnect": float("nan")})):
        with pytest.raises(fd.FsodError, match="got"):
            Reader().predict_video(source, **options)


def test_a_file_is_read_only_a_little_ahead_and_no_further_once_abandoned(clips):
    with VideoReader(video_source(clips["clip.mp4"])) as reader:
        eventually(lambda: reader._decoded >= 3)
        assert next(iter(reader)).number == 0
    assert reader._decoded <= 6
    for _ in Reader().predict_video(clips["clip.mp4"]):
        assert decoding_threads()
        break
    assert not decoding_threads()


def test_tasks_answer_together_as_they_do_for_images(tmp_path):
    export_toy(tmp_path / "repo")
    write_video(tmp_path / "a.mkv", [halves()] * 2, "ffv1")
    with fd.load_tasks(tmp_path / "repo") as group:
        expected = list(group.predict(halves())["toy"])
        frames = list(group.predict_video(tmp_path / "a.mkv"))
    assert [list(one.by_task["toy"]) for one in frames] == [expected] * 2
    assert frames[0].detections.labels[0] == "toy/red"


def test_a_slow_reader_gets_the_newest_frame_and_the_count_of_the_dropped():
    taken = threading.Event()

    def numbers():
        for number in endless():
            if taken.is_set():
                yield from range(number, number + 20)
                return
            yield number

    with camera(sent := numbers()) as host, logged() as messages:
        frames = Reader().predict_video(f"http://{host}/video", reconnect=0)
        first = next(frames)
        taken.set()
        eventually(lambda: not decoding_threads())
        last = next(frames)
        with pytest.raises(fd.VideoError, match=f"was lost: stopped after frame {last.index}"):
            next(frames)
    assert next(sent, None) is None
    assert last.index >= first.index + 20
    assert (number_of(last.image), last.dropped) == (last.index % 256, last.index - 1)
    assert f"dropped {last.dropped} of {last.index + 1} frames" in messages[-1]


def test_a_lost_stream_is_reconnected_and_its_frames_count_on():
    taken = threading.Event()

    def afterwards():  # a newer frame would replace the last one of the first connection, if that still waited
        taken.wait(60)
        yield from (200 for _ in endless())

    with camera(range(40), afterwards()) as host, logged() as messages:
        frames = []
        for frame in Reader().predict_video(f"http://me:s3cret@{host}/video"):
            frames.append(frame)
            if frame.index >= 39:
                taken.set()
            if number_of(frame.image) == 200:
                break
        eventually(lambda: not decoding_threads())
    assert (frames[-2].index, frames[-1].index >= 40) == (39, True)
    assert (np.diff([one.time for one in frames]) > 0).all()
    assert re.search(f"http://{host}#.{{8}} was lost after frame 39", "\n".join(messages))


def test_the_time_counts_a_silence_after_which_the_last_frames_come_late(tmp_path):
    remaining = [write_video(tmp_path / "a.ts", [numbered(number)] * 8).read_bytes() for number in (2, 1)]

    def answer(request):
        request.send_response(200)
        request.end_headers()
        request.wfile.write(remaining.pop() if remaining else b"")
        threading.Event().wait(0.8 * len(remaining))

    with http_server(answer) as host:
        frames = Reader().predict_video(f"http://{host}/a.ts", reconnect=5)
        later = next(one for one in frames if number_of(one.image) == 2)
        frames.close()
    assert later.time >= 1


def test_a_stream_that_stays_lost_is_given_up():
    with camera(range(40)) as host:
        frames, error = until_error(f"http://me:s3cret@{host}/video", reconnect=0.3)
        refused = until_error(f"http://me:s3cret@{host}/video")[1]
    assert (frames[-1].index, error.frame) == (39, 39)
    assert "401" in str(refused)
    assert "s3cret" not in repr([(one, vars(one), one.__context__) for one in (error, refused)])


def test_a_file_on_the_web_is_not_live_and_an_image_is_no_video(clips):
    def answer(request):
        content = encode(halves()) if request.path.endswith("png") else clips["clip.mp4"].read_bytes()
        request.send_response(200)
        request.send_header("Content-Length", len(content))
        request.end_headers()
        request.wfile.write(content)

    with http_server(answer) as host:
        assert [one.index for one in Reader().predict_video(f"http://{host}/clip.mp4")] == list(range(30))
        assert "is one image" in str(until_error(f"http://{host}/photo.png")[1])


def test_a_video_whose_frames_all_fail_is_given_up(tmp_path):
    export_toy(tmp_path / "repo")
    clip, errors = write_video(tmp_path / "a.mp4", [np.zeros((600, 800, 3), np.uint8)] * 9), []
    assert not fd.predict(tmp_path / "repo", clip, slice=32, on_error=errors.append)
    assert [isinstance(error, fd.VideoError) for error in errors] == [False, False, True]
    assert "passes" in str(errors[-1])


def test_a_title_in_a_local_encoding_is_no_error(tmp_path):
    path = write_video(tmp_path / "a.mkv", 3, prepare=lambda stream: stream.metadata.update(title="Kuxche"))
    assert b"Kuxche" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Kuxche", "Küche!".encode("cp1252")))
    assert len(list(Reader().predict_video(path))) == 3


def test_a_stream_gives_no_warning_about_the_options_of_other_protocols(recwarn):
    with camera(range(5)) as address:
        frames, _ = until_error(f"http://{address}/camera", reconnect=0)
    assert frames
    assert not [one for one in recwarn if "options" in str(one.message)]
