"""From DATA, a file or a folder, to its subsets. Formats are recognised by their content."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from ...errors import FsodError
from ...progress import log
from ..files.archives import is_zip, unpack
from ..files.crop_layout import unlike_crops
from ..files.roles import role_of
from ..files.tree import read_tree
from ..problems import Problems, listed
from ..records import Records
from .interface import Claim, File, Format, Found, Subset
from .table import FORMATS

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")


def find_subsets(path: Path) -> list[Subset]:
    for format in FORMATS:
        if located := format.locate(path):
            return located
    if not path.exists():
        raise FsodError(f"{path} does not exist. Give an annotation file or a dataset folder.")
    if path.is_dir():
        return _in_folder(path)
    if is_zip(path):
        return _in_archive(path)
    file = File(path)
    format = _format_of(file)
    if format.subsets:
        return format.subsets(Found(path.parent, [path], is_folder=False))
    return [Subset(path, partial(_read_file, file))]


def _in_archive(archive: Path) -> list[Subset]:
    folder = unpack(archive)
    for format in FORMATS:
        if located := format.locate(folder):
            return located
    return _in_folder(folder, archive)


def _in_archives(archives: list[Path], folder: Path) -> list[Subset]:
    """A folder's only archive, or one for each set."""
    roles = [role_of(archive.relative_to(folder)) for archive in archives]
    if len(archives) > 1 and (None in roles or len(set(roles)) < len(roles)):
        names = listed([archive.relative_to(folder) for archive in archives])
        raise FsodError(f"{folder} holds several archives: {names}. Give the one that you mean.")
    subsets = []
    for archive, role in zip(archives, roles, strict=True):
        inside = _in_archive(archive)
        subsets += [replace(inside[0], role=role)] if role and len(inside) == 1 else inside
    return subsets


def _recognise(file: File) -> tuple[Format, Claim] | None:
    return next(((format, claim) for format in FORMATS if (claim := format.recognise(file))), None)


def _format_of(file: File) -> Format:
    if recognised := _recognise(file):
        return recognised[0]
    if file.suffix in _ARCHIVES:
        raise _packed(file.path)
    if fault := _lack(file):
        raise FsodError(f"{file.path} {fault}. {_known()}")
    raise FsodError(f"{file.path} is not an annotation file. Give such a file, or a dataset's folder. {_known()}")


def _lack(file: File) -> str | None:
    """Why no format knows a file that has the suffix of some."""
    marks = [format.mark for format in FORMATS if file.suffix in format.suffixes]
    return f"is {file.suffix[1:].upper()}, but has no {' or '.join(marks)}" if marks else None


def _read_file(file: File, images: Path | None, problems: Problems) -> Records:
    try:
        if (read := _format_of(file).read) is None:
            raise FsodError(f"{file.path} has changed while it was read. Try again.")
        return read(file, images, problems)
    finally:
        vars(file).pop("json", None)  # it may take gigabytes


def _in_folder(folder: Path, archive: Path | None = None) -> list[Subset]:
    """`archive` is what the folder was unpacked from."""
    tree = read_tree(folder)
    found = {format: Found(folder, []) for format in FORMATS}
    for one in found.values():
        one.tree = tree
    claims = dict.fromkeys(FORMATS, Claim.NONE)
    derived: list[Path] = []
    for file in map(File, tree.files):
        try:
            if recognised := _recognise(file):
                format, claim = recognised
                claims[format] = max(claims[format], claim)
                (derived if claim == Claim.DERIVED else found[format].files).append(file.path)
        except FsodError:
            for format in FORMATS:
                if file.suffix in format.suffixes:
                    claims[format] = max(claims[format], Claim.DAMAGED)
                    found[format].damaged.append(file.path)
    claims |= {format: format.claim_folder(found[format]) for format in FORMATS if format.claim_folder}

    def example(format: Format) -> str:
        return format.name + "".join(f" ({tree.name_of(file)})" for file in found[format].files[:1])

    best = max(FORMATS, key=claims.__getitem__)
    sure = [format for format in FORMATS if claims[format] >= Claim.YIELDING]
    if len(rivals := [format for format in sure if claims[format] == claims[best]]) > 1:
        examples = " and ".join(sorted(map(example, rivals)))
        raise FsodError(f"{folder} holds labels in several formats: {examples}. Give the file or subfolder to read.")
    if others := [example(format) for format in sure if format is not best]:
        log.warning("%s is read as %s. To read its %s instead, give that.", folder, best.name, " or ".join(others))
    if not claims[best]:
        archives = tree.with_suffix(*_ARCHIVES)
        if archives and not archive and all(map(is_zip, archives)):
            return _in_archives(archives, folder)
        if archives:
            raise _packed(archives[0])
        near = [f" {tree.name_of(file)} {fault}." for file in tree.files if (fault := _lack(File(file)))]
        crops = f" Nor is it read as crops per class: {fault}." if not archive and (fault := unlike_crops(tree)) else ""
        raise FsodError(f"{archive or folder} holds no annotation file.{''.join(near[:3])}{crops} {_known()}")
    return best.subsets(found[best]) if best.subsets else _subset_per_file(found[best], derived)


def _subset_per_file(found: Found, derived: list[Path]) -> list[Subset]:
    """A split counts if it fills a role that the labels leave open, and a damaged file if it may be one of them."""
    files = found.files or derived or found.damaged
    roles = {file: role_of(file.relative_to(found.root)) for file in (*found.files, *derived, *found.damaged)}
    homes, taken = {file.parent for file in files}, {None, *map(roles.get, files)}
    more = [file for file in derived if roles[file] not in taken]
    more += [file for file in found.damaged if file.parent in homes or roles[file]]
    return [Subset(file, partial(_read_file, File(file)), roles[file]) for file in sorted({*files, *more})]


def _packed(file: Path) -> FsodError:
    return FsodError(f"{file} is an archive{' inside another' * is_zip(file)}. Unpack it, and give its folder.")


def _known() -> str:
    return f"These formats are read: {', '.join(format.title for format in FORMATS)}."
