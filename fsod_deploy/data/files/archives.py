"""Zip archives. Each is unpacked into the cache, in a folder that is named by its hash."""

import os
import re
import shutil
import stat
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PureWindowsPath
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from ...errors import FsodError
from ...files import cache_root, sha256_of, staged
from ...progress import log
from ..problems import Problems, listed
from .tree import HIDDEN

MAX_BYTES = 20_000_000_000
MAX_FILES = 200_000
MAX_RATIO = 100  # of the unpacked bytes to the archive's
_ANY_RATIO_BYTES = 100_000_000  # labels and drawn images pack far better than photos
_FOLDER = "archives"
_ORIGIN = ".origin"  # in an unpacked folder: the path of its archive
_BY_HAND = "Unpack it yourself, and give its folder."


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def unpack(archive: Path) -> Path:
    """The folder with the archive's files. Those that are there already, and whole, are not written again."""
    try:
        with ZipFile(archive, metadata_encoding="utf-8") as opened:  # macOS writes UTF-8 without saying so
            members = _members(opened, archive)
            folder = cache_root().absolute() / _FOLDER / _digest(archive)
            if wanted := {name: one for name, one in members.items() if not _is_whole(folder / name, one)}:
                _check_room(folder, sum(one.file_size for one in wanted.values()), archive)
                log.info("Unpacking %s into %s.", archive, folder)
            for name, member in wanted.items():
                with staged(folder / name) as scratch, opened.open(member) as source, scratch.open("wb") as target:
                    shutil.copyfileobj(source, target)
        with staged(folder / _ORIGIN) as scratch:
            scratch.write_bytes(bytes(archive.resolve()))
    except UnicodeDecodeError:
        raise FsodError(f"{archive} has file names that are not UTF-8. {_BY_HAND}") from None
    except (BadZipFile, EOFError, NotImplementedError, ValueError, zlib.error) as error:
        raise FsodError(f"{archive} is not a whole zip archive ({error}). Download or export it again.") from None
    except OSError as error:
        raise FsodError(f"{archive} cannot be unpacked ({error}). {_BY_HAND}") from None
    return folder


def origins(folders: Iterable[Path]) -> dict[str, Path]:
    """The archives that any of these folders were unpacked from, by their hashes."""
    found = {}
    for folder in sorted(set(filter(None, map(_unpacked_root, folders)))):
        with suppress(FileNotFoundError):
            found[folder.name] = Path(os.fsdecode((folder / _ORIGIN).read_bytes()))
    return found


def restored(
    paths: Sequence[Path],
    written: Sequence[Path],
    archives: Mapping[str, Sequence[str]],
    home: Path,
    problems: Problems,
) -> list[Path]:
    """`paths`, with each missing one unpacked again. `written` is where each was, in whichever cache.

    `archives` gives the places where each may be, as paths from `home`.
    """

    @cache
    def unpacked(digest: str) -> Path | None:
        for archive in (home / place for place in archives[digest]):
            if os.path.isfile(archive) and _digest(archive) == digest:  # noqa: PTH113 (a name may be too long)
                return unpack(archive)
        places = listed(archives[digest][-1:])
        problems.warn("lost archive", f"its images came from {places}, which is gone or has changed. Put it back.")
        return None

    found = []
    for path, old in zip(paths, written, strict=True):
        root = None if os.path.isfile(path) else _unpacked_root(old)  # noqa: PTH113
        folder = unpacked(root.name) if root and root.name in archives else None
        found.append(folder / old.relative_to(root) if root and folder else path)
    return found


def _digest(archive: Path) -> str:
    return sha256_of(archive)[:16]


def _unpacked_root(path: Path) -> Path | None:
    folders = (path, *path.parents)
    return next((one for one in folders if one.parent.name == _FOLDER and re.fullmatch("[0-9a-f]{16}", one.name)), None)


def _members(opened: ZipFile, archive: Path) -> dict[Path, ZipInfo]:
    """The files to unpack. Every limit is checked before any is written, and none gives more than it declares."""
    entries = opened.infolist()
    size, packed = sum(entry.file_size for entry in entries), archive.stat().st_size
    if len(entries) > MAX_FILES:
        raise FsodError(f"{archive} holds {len(entries):,} files, and the most is {MAX_FILES:,}. {_BY_HAND}")
    if size > MAX_BYTES:
        raise FsodError(f"{archive} unpacks to {size:,} bytes, and the most is {MAX_BYTES:,}. {_BY_HAND}")
    if size > max(_ANY_RATIO_BYTES, MAX_RATIO * packed):
        raise FsodError(
            f"{archive} unpacks to {size // packed:,} times its size, and the most is {MAX_RATIO}. {_BY_HAND}"
        )
    members: dict[Path, ZipInfo] = {}
    for entry in entries:
        name = PureWindowsPath(entry.filename)  # it knows both slashes, and drives
        if fault := _fault(entry, name):
            raise FsodError(f"{archive} holds {entry.filename[:200]!r}, which {fault}. Pack the dataset's files again.")
        if entry.filename.endswith(("/", "\\")) or any(part.startswith(HIDDEN) for part in name.parts):
            continue
        if members.setdefault(Path(*name.parts), entry).CRC != entry.CRC:
            raise FsodError(f"{archive} holds two different files named {entry.filename!r}. Pack it again with one.")
    return members


def _fault(entry: ZipInfo, name: PureWindowsPath) -> str | None:
    if entry.filename == "/":  # some services write an entry for the folder itself
        return None
    if name.anchor or ".." in name.parts:
        return "lies outside its folder"
    if not name.parts and not entry.filename.endswith("/"):
        return "is no file's name"
    if stat.S_ISLNK(entry.external_attr >> 16):
        return "is a link"
    if entry.flag_bits & 1:
        return "has a password"
    if entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # zipfile does not bound the others' memory
        return "is compressed by another method than Deflate"
    return None


def _is_whole(file: Path, member: ZipInfo) -> bool:
    if not file.is_file() or file.stat().st_size != member.file_size:
        return False
    checksum = 0
    with file.open("rb") as opened:
        while block := opened.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum == member.CRC


def _check_room(folder: Path, needed: int, archive: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(folder.parent).free):
        raise FsodError(
            f"{archive} needs {needed:,} bytes in {folder.parent}, where {free:,} are free. "
            "Make room, or set FSOD_DEPLOY_CACHE to a folder on another disk."
        )
