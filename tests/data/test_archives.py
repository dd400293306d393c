import shutil
import stat
import zipfile

import pytest

import fsod_deploy
from fsod_deploy import FsodError
from fsod_deploy.data.files import archives
from fsod_deploy.data.loading import read_dataset
from tests.data.exports import SCENE, cvat, scene_of, voc, yolo


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FSOD_DEPLOY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def packed(folder, target, spell=str, extra=()):
    """The folder's files, which are then removed, and `extra` pairs of a member and its content."""
    target.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            archive.writestr(spell(file.relative_to(folder).as_posix()), file.read_bytes())
        for member, content in extra:
            archive.writestr(member, content)
    shutil.rmtree(folder)
    return target


@pytest.mark.parametrize("writer", [yolo, cvat])
@pytest.mark.parametrize("spell", [str, "données/{}".format, "./{}".format, lambda name: name.replace("/", "\\")])
def test_an_archive_reads_as_its_folder_does(writer, spell, tmp_path):
    junk = [("__MACOSX/._one.xml", "x"), ("empty/", ""), ("/", "")]
    archive = packed(writer(tmp_path / "plain"), tmp_path / "in" / "export.ZIP", spell, junk)
    for given in (archive, archive.parent):
        dataset = read_dataset(given)
        assert (scene_of(dataset), dataset.warnings) == (SCENE, ())
    assert list(archive.parent.iterdir()) == [archive]


def test_a_folder_may_have_an_archive_per_set(tmp_path):
    for name, stem in (("train", "one"), ("valid", "two")):
        packed(voc(tmp_path / "plain", {stem: SCENE[stem]}), tmp_path / "in" / f"{name}.zip")
    assert list(scene_of(read_dataset(tmp_path / "in", role="val"))) == ["two"]
    (tmp_path / "in" / "valid.zip").rename(tmp_path / "in" / "more.zip")
    with pytest.raises(FsodError, match=r"several archives: more\.zip, train\.zip"):
        read_dataset(tmp_path / "in")


def test_a_split_opens_while_either_the_archive_or_the_cache_is_there(tmp_path, cache, monkeypatch):
    archive = packed(yolo(tmp_path / "plain"), tmp_path / "project" / "export.zip")
    fsod_deploy.split(archive, classes=["cat", "dog"], out=archive.with_name("all.json"))
    fsod_deploy.split(archive.with_name("all.json"), classes=["cat", "dog"], out=archive.with_name("again.json"))
    away = archive.rename(tmp_path / "away.zip")
    assert scene_of(read_dataset(archive.with_name("again.json"))) == SCENE

    shutil.rmtree(cache)
    found = fsod_deploy.inspect(archive.with_name("again.json"))
    assert "export.zip, which is gone" in found.warnings[0]
    assert len(found.errors) == 3

    away.rename(archive)
    moved = archive.parent.rename(tmp_path / "moved")
    monkeypatch.setenv("FSOD_DEPLOY_CACHE", str(tmp_path / "another machine"))
    assert scene_of(read_dataset(moved / "again.json")) == SCENE


def test_the_unpacked_copy_is_not_trusted_and_a_new_export_does_not_replace_it(tmp_path, cache):
    archive = packed(yolo(tmp_path / "plain"), tmp_path / "export.zip")
    first = read_dataset(archive)
    (label,) = cache.rglob("one.txt")
    label.write_text(label.read_text().replace("0 ", "1 ", 1))
    next(cache.rglob("two.jpg")).unlink()
    assert scene_of(read_dataset(archive)) == SCENE
    packed(yolo(tmp_path / "plain", {"four": SCENE["two"]}), archive)
    assert list(scene_of(read_dataset(archive))) == ["four"]
    assert all(sample.path.is_file() for sample in first.samples)


def member(name, **fields):
    info = zipfile.ZipInfo(name)
    for key, value in fields.items():
        setattr(info, key, value)
    return info


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("../out.txt", "outside its folder"),
        ("a\\..\\..\\out.txt", "outside its folder"),
        ("{folder}/out.txt", "outside its folder"),
        ("C:/out.txt", "outside its folder"),
        (member("link", external_attr=(stat.S_IFLNK | 0o777) << 16), "is a link"),
        (member("other.txt", compress_type=zipfile.ZIP_BZIP2), "another method"),
        ("data.yaml", "two different files"),
    ],
)
def test_what_is_no_plain_file_inside_is_refused_before_anything_is_written(entry, cause, tmp_path):
    entry = entry.format(folder=tmp_path) if isinstance(entry, str) else entry
    archive = packed(yolo(tmp_path / "plain"), tmp_path / "export.zip", extra=[(entry, "..")])
    with pytest.raises(FsodError, match=rf"export\.zip.*{cause}"):
        read_dataset(archive)
    assert list(tmp_path.iterdir()) == [archive]


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [("MAX_FILES", 7, "8 files"), ("MAX_BYTES", 10**6, "the most is 1,000,000"), ("_ANY_RATIO_BYTES", 0, "times its")],
)
def test_an_archive_past_a_limit_is_refused_before_anything_is_written(limit, value, cause, tmp_path, monkeypatch):
    archive = packed(yolo(tmp_path / "plain"), tmp_path / "export.zip", extra=[("zeros", bytes(3_000_000))])
    monkeypatch.setattr(archives, limit, value)
    with pytest.raises(FsodError, match=cause):
        read_dataset(archive)
    assert list(tmp_path.iterdir()) == [archive]


def test_a_member_gives_no_more_than_it_declares(tmp_path, cache):
    archive = tmp_path / "export.zip"
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as opened:
        opened.writestr("zeros", bytes(3_000_000))
        opened.getinfo("zeros").file_size = 10
    with pytest.raises(FsodError, match="not a whole zip archive"):
        read_dataset(archive)
    assert not [file for file in cache.rglob("*") if file.is_file()]


def test_an_archive_inside_another_is_not_unpacked(tmp_path):
    packed(yolo(tmp_path / "plain"), tmp_path / "outer" / "inner.zip")
    with pytest.raises(FsodError, match=r"inner\.zip is an archive inside another"):
        read_dataset(packed(tmp_path / "outer", tmp_path / "outer.zip"))
