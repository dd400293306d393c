"""FFmpeg's own V4L2 reader, on the mock device of webcam.c. This file is also the process that reads it."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fsod_deploy as fd
from fsod_deploy.runtime import VideoReader, video_source


def unplug_and_plug_in():
    """Prints each frame's time and colour. One frame waits while the camera is closed."""
    with VideoReader(video_source(7)) as reader:
        frames = iter(reader)
        seen = [next(frames)]
        while not reader._waiting:
            time.sleep(0.01)
        Path("unplugged").touch()
        while "memfd:camera" in Path("/proc/self/maps").read_text():
            time.sleep(0.01)
        seen.append(next(frames))
        try:
            VideoReader(video_source("/dev/video7"))
        except fd.VideoError as error:
            sys.stderr.write(str(error))
        Path("unplugged").unlink()
        seen.append(next(frames))
    json.dump([(one.time, one.image[0, 0].tolist()) for one in seen], sys.stdout)


def test_a_camera_may_be_unplugged_and_plugged_in_again(tmp_path):
    if not shutil.which("cc") or not Path("/usr/include/linux/videodev2.h").exists():
        pytest.skip("needs a C compiler and Linux's headers")
    mock = tmp_path / "webcam.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("webcam.c"), "-o", mock], check=True)
    options = {"cwd": tmp_path, "env": os.environ | {"LD_PRELOAD": str(mock)}, "timeout": 60}
    result = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    times, colours = zip(*json.loads(result.stdout), strict=True)
    assert times[0] < times[1] < times[2]
    assert list(colours) == [pytest.approx([255, 0, 0], abs=3)] * 3
    assert "Camera 7 was lost after frame" in result.stderr
    assert "Camera /dev/video7 cannot be opened" in result.stderr


if __name__ == "__main__":
    unplug_and_plug_in()
