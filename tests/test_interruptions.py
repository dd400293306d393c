"""A kill or a full disk at every moment at which a command touches the file system."""

import errno
import itertools
import os
import shutil
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest

import fsod_deploy
from fsod_deploy import FsodError
from fsod_deploy.export.repository.versions import activate, remove
from fsod_deploy.runs.store import read_manifest, read_tensors
from fsod_deploy.runtime.repository import list_tasks, list_versions
from tests.export.toy import DECODING, export_toy, halves

NEW = replace(DECODING, classes=("new", "g", "b"))
_watchers = []


def _audit(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if _watchers and (writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")):
        folder, action = _watchers.pop()
        try:
            if any(str(folder) in str(argument) for argument in arguments[:2]):
                action(event)
        finally:
            _watchers.append((folder, action))


sys.addaudithook(_audit)


@contextmanager
def before_each_change(folder, action):
    _watchers.append((folder, action))
    try:
        yield
    finally:
        _watchers.clear()


def as_kills_leave_it(folder, command):
    """Copies of `folder` from each moment of `command`. A kill runs no clean-up, so it leaves just these."""
    copies = []

    def copy(_):
        copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}")))

    with before_each_change(folder, copy):
        command(folder)
    return copies


def as_a_full_disk_leaves_it(folder, command):
    """The same where, from each moment on, nothing can be created."""
    for room in itertools.count():
        copy, left = shutil.copytree(folder, folder.with_name(f"full-{room}")), itertools.count(room, -1)

        def fill(event, left=left):
            if event in ("open", "os.mkdir") and next(left) <= 0:
                raise OSError(errno.ENOSPC, "No space left on device")

        with before_each_change(copy, fill), suppress(OSError, FsodError):
            command(copy)
        if next(left) >= 0:
            return
        yield copy


def label_of(task):
    with fsod_deploy.load(task, device="cpu") as detector:
        return detector.predict(halves()).labels[0]


@pytest.mark.parametrize("interrupted", [as_kills_leave_it, as_a_full_disk_leaves_it])
@pytest.mark.parametrize(
    "command",
    [
        lambda repository: export_toy(repository, decoding=NEW, trunk_key="third"),
        lambda repository: export_toy(repository, "added", decoding=NEW, trunk_key="first"),
        lambda repository: activate(repository / "toy", 1),
        lambda repository: remove(repository / "toy"),
    ],
    ids=["update", "add", "rollback", "remove"],
)
def test_a_repository_stays_whole(tmp_path, interrupted, command):
    for name, trunk in (("other", "first"), ("toy", "first"), ("other", "second"), ("toy", "second")):
        export_toy(tmp_path / "repo", name, trunk_key=trunk)
    copies = list(interrupted(tmp_path / "repo", command))
    assert len(copies) >= 2
    for copy in copies:
        assert label_of(copy / "other") == "red"
        for task in list_tasks(copy):
            assert label_of(copy / task.name) in ("red", "new")
            for version in list_versions(copy / task.name):
                activate(copy / task.name, version)
                assert label_of(copy / task.name) in ("red", "new")
        export_toy(copy, decoding=NEW, trunk_key="third")
        assert label_of(copy / "toy") == "new"


@pytest.mark.parametrize("interrupted", [as_kills_leave_it, as_a_full_disk_leaves_it])
def test_a_run_and_the_cache_stay_whole(train, tmp_path, monkeypatch, interrupted):
    def finetune(folder, steps=2):
        monkeypatch.setenv("FSOD_DEPLOY_CACHE", str(folder / "cache"))
        run = train(folder / "run", shots=1, steps=steps, mirror=False, negatives="naive", overwrite=True)
        return read_manifest(run.path).tensors_sha256

    expected, old = finetune(tmp_path / "undisturbed"), finetune(tmp_path / "work", steps=1)
    shutil.rmtree(tmp_path / "work" / "cache")
    copies = list(interrupted(tmp_path / "work", finetune))
    assert len(copies) >= 8
    for copy in copies:
        runs = list(copy.glob("run/run.json")) or list(copy.glob("run.replaced-*/run.json"))
        manifest = read_manifest(runs[0].parent)
        assert manifest.tensors_sha256 in (old, expected)
        read_tensors(runs[0].parent, manifest)
    for copy in copies[::5]:
        assert finetune(copy) == expected
