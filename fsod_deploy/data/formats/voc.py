"""The reader of Pascal VOC: one XML file per image. Coordinates are taken as written, with no shift of one pixel."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from ..files.documents import load_lines, load_xml
from ..files.roles import names_a_role, role_of
from ..files.tree import Tree
from ..images import Size
from ..problems import Problems, listed
from ..records import NO_BOX, Annotation, Box, ClassNames, ImageRecord, Records, bounding_box, rotated_about_centre
from .interface import Claim, File, Format, Found, Subset, read_file_per_image, sure_if

_CONVENTION = "xmin, ymin, xmax and ymax in pixels"


def _recognise(file: File) -> Claim:
    return sure_if(file.suffix == ".xml" and load_xml(file.path).tag == "annotation")


def _subsets(found: Found) -> list[Subset]:
    """By the lists in ImageSets/Main where there are any, else by folder."""
    tree, files = found.tree.with_neighbours(), sorted(found.files + found.damaged)
    lists = [file for file in tree.with_suffix(".txt") if file.parts[-3:-1] == ("ImageSets", "Main")]
    named = [file for file in lists if names_a_role(file.stem) and file.stem.lower() != "trainval"]
    if not any(role_of(Path(file.stem)) == "train" for file in named):
        named += [file for file in lists if file.stem.lower() == "trainval"]
    if by_list := [
        Subset(file, partial(_read_listed, tree, files, file, named), role_of(Path(file.stem)))
        for file in named
        if any(load_lines(file))
    ]:
        return by_list
    groups = tree.by_role(files)
    return [
        Subset(Path(os.path.commonpath(some)), partial(_read, tree, some, files), role) for role, some in groups.items()
    ]


def _read_listed(
    tree: Tree, files: Sequence[Path], listing: Path, lists: Sequence[Path], images: Path | None, problems: Problems
) -> Records:
    home = listing.parents[2] / "Annotations"
    by_name = {Path(os.path.relpath(file, home)).with_suffix("").as_posix(): file for file in files}
    names = list(dict.fromkeys(filter(None, load_lines(listing))))
    for name in names:
        if name not in by_name:
            problems.error("no annotation", f"{name} has no file {home / name}.xml. Restore it, or delete the line.")
    everywhere = {name for each in lists for name in load_lines(each)}
    if listing == lists[0] and (rest := [name for name in by_name if name not in everywhere and ".." not in name]):
        problems.warn(
            "unlisted",
            f"{len(rest):,} annotation files are in none of the lists beside it, and are left out: {listed(rest, 3)}.",
        )
    return _read(tree, [by_name[name] for name in names if name in by_name], None, images, problems)


def _read(
    tree: Tree, files: Sequence[Path], siblings: Sequence[Path] | None, images: Path | None, problems: Problems
) -> Records:
    classes, entries = read_file_per_image(_entry, tree, files, siblings, images, problems)
    return classes.records("voc", entries, _CONVENTION, problems.source)


def _entry(file: Path, name: str, image_tree: Tree, classes: ClassNames, problems: Problems) -> ImageRecord:
    root = load_xml(file)
    declared = (root.findtext("filename") or "").strip()
    image = image_tree.image_for(file, declared) or file.with_name(Path(declared).name or f"{file.stem}.jpg")
    height, width = (_number(root.findtext(f"size/{side}")) for side in ("height", "width"))
    size = Size(round(height), round(width)) if 1 <= height < math.inf and 1 <= width < math.inf else None
    entry = ImageRecord(name[: -len(file.suffix)], image, size)
    for number, element in enumerate(root.findall("object"), 1):
        where = f"object {number} of {name}"
        if label := (element.findtext("name") or "").strip():
            degrees = _number(element.findtext("attributes/attribute[name='rotation']/value"))
            entry.labels.append(
                rotated_about_centre(Annotation(where, _box(element), classes.index(label)), degrees, problems)
            )
        else:
            problems.error("no class", f"{where} has no name. Give it one, or delete it.")
    return entry


def _box(element: Element) -> Box:
    if element.find("bndbox") is None:
        return NO_BOX
    return bounding_box([_number(element.findtext(f"bndbox/{axis}{end}")) for axis in "xy"] for end in ("min", "max"))


def _number(text: str | None) -> float:
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        return math.nan


FORMAT = Format("voc", "Pascal VOC", (".xml",), "<annotation>, so it is not Pascal VOC", _recognise, subsets=_subsets)
