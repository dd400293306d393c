"""From DATA, a file or a folder, to its subsets. Formats are recognised by their content."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...errors import FsodError
from ..files.documents import load_json, load_xml, load_yaml
from ..files.tree import Tree, read_tree
from ..problems import Problems
from . import coco, detectron2, label_studio, labelme, nuimages, tfa, voc, yolo
from .records import Content, Subset, role_of
from .yolo_layout import is_label_file, is_layout, names_file, read_layout

_KNOWN = "COCO, LVIS, Label Studio's JSON, Pascal VOC, YOLO, LabelMe, TFA's few-shot files and nuImages' tables"
_YAML = (".yaml", ".yml")
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
# Kinds of file that only count where a folder has nothing else, best first. A damaged file is read to be reported.
_LAST_RESORTS = ("split", "broken.json", "broken.xml")


def find_subsets(path: Path) -> list[Subset]:
    if not path.exists():
        if registered := detectron2.subsets(path):
            return registered
        raise FsodError(f"{path} does not exist. Give an annotation file or a dataset folder.")
    return nuimages.subsets(path) or (_in_folder(path) if path.is_dir() else _of_file(path))


def _of_file(file: Path) -> list[Subset]:
    suffix = file.suffix.lower()
    if tfa.shots_of(file):
        return tfa.subsets([file])
    if suffix == ".json":
        return [Subset(file, partial(_read_json, file))]
    if suffix in _YAML or names_file(file):
        return _yolo_subsets(read_tree(file.parent), [file])
    if suffix == ".xml":
        if not voc.is_voc(load_xml(file)):
            raise FsodError(f"{file} is XML, but not Pascal VOC. These formats are read: {_KNOWN}.")
        return voc.subsets(_around(file), [file])
    if suffix in _ARCHIVES:
        raise _packed(file)
    raise FsodError(f"{file} is not an annotation file. Give a dataset's folder, or a file of {_KNOWN}.")


def _packed(file: Path) -> FsodError:
    return FsodError(f"{file} is an archive. Unpack it, and give its folder.")


def _read_json(file: Path, images: Path | None, problems: Problems) -> Content:
    document = load_json(file)
    if label_studio.is_label_studio(document):
        return label_studio.read(file, document, images, problems)
    if labelme.is_labelme(document):
        return labelme.subsets(_around(file), [file])[0].read(images, problems)
    if not coco.is_coco(document):
        raise FsodError(f'{file} is JSON, but has no "images" list, tasks or "shapes". These are read: {_KNOWN}.')
    return coco.read(file, document, images, problems)


def _in_folder(folder: Path) -> list[Subset]:
    tree = read_tree(folder)
    found: dict[str, list[Path]] = {}
    for file in tree.files:
        if kind := _kind(file):
            found.setdefault(kind, []).append(file)
    # Other tools leave lists of class names too, so YOLO needs its label files.
    if "yolo" in found or not found.keys() - set(_LAST_RESORTS):
        layouts = found.pop("yolo", [])
        if any(is_label_file(file, tree) for file in tree.with_suffix(".txt")) or (layouts and not found):
            found["yolo"] = layouts
    resorts = [kind for kind in _LAST_RESORTS if kind in found]
    kinds = [kind for kind in found if kind not in resorts] or resorts[:1]
    if not kinds and (archives := tree.with_suffix(*_ARCHIVES)):
        raise _packed(archives[0])
    if not kinds:
        raise FsodError(f"{folder} holds no annotation file. These formats are read: {_KNOWN}.")
    if len(kinds) > 1:
        examples = " and ".join(f"{kind} ({tree.name_of(found[kind][0])})" for kind in kinds)
        raise FsodError(f"{folder} holds labels in several formats: {examples}. Give the file or subfolder to read.")

    (kind,) = kinds
    files = found[kind]
    if kind == "tfa":
        return tfa.subsets(files)
    if kind == "yolo":
        return _yolo_subsets(tree, files or list(_layouts_above(folder)))
    if kind in ("voc", "broken.xml"):
        files = sorted({*files, *found.get("broken.xml", ())})
        return voc.subsets(_with_neighbours(tree), files)
    if kind == "labelme":
        return labelme.subsets(_with_neighbours(tree), sorted(files + found.get("broken.json", [])))
    roles = {file: role_of(file.relative_to(folder)) for file in tree.with_suffix(".json")}
    homes, taken = {file.parent for file in files}, {None, *map(roles.get, files)}
    files += [file for file in found.get("split", ()) if roles[file] not in taken]
    files += [file for file in found.get("broken.json", ()) if file.parent in homes or roles[file]]
    return [Subset(file, partial(_read_json, file), roles[file]) for file in sorted(set(files))]


def _kind(file: Path) -> str | None:
    suffix = file.suffix.lower()
    try:
        if tfa.shots_of(file):
            return "tfa"
        if names_file(file) or (suffix in _YAML and (file.stem == "data" or is_layout(load_yaml(file)))):
            return "yolo"
        if suffix == ".xml":
            return "voc" if voc.is_voc(load_xml(file)) else None
        document = load_json(file) if suffix == ".json" else None
    except FsodError:
        return "yolo" if suffix in _YAML else f"broken{suffix}"
    if coco.is_coco(document):
        return "split" if coco.is_split(document) else "coco"
    return (
        "labelme"
        if labelme.is_labelme(document)
        else "label-studio"
        if label_studio.is_label_studio(document)
        else None
    )


def _yolo_subsets(tree: Tree, files: Sequence[Path]) -> list[Subset]:
    if not files:
        raise FsodError(
            f"{tree.root} holds YOLO labels, but not their class names. Add data.yaml with `names`, or classes.txt "
            "with a name per line."
        )
    layouts = [read_layout(file) for file in [file for file in files if not names_file(file)] or files]
    for other in layouts[1:]:
        if (other.categories, other.sets) != (layouts[0].categories, layouts[0].sets):
            raise FsodError(f"{layouts[0].source} and {other.source} differ. Give the one that you mean.")
    if subsets := yolo.subsets(_with_neighbours(tree), layouts[0]):
        return subsets
    raise FsodError(f"{layouts[0].source} names the classes, but {tree.root} holds no YOLO label file. Add them.")


def _layouts_above(folder: Path) -> Iterator[Path]:
    """For one set's folder, such as dataset/valid. They come from the nearest folder that has any."""
    for parent in folder.absolute().parents[:2]:
        with suppress(OSError):
            if files := [file for file in sorted(parent.iterdir()) if file.suffix != ".json" and _kind(file) == "yolo"]:
                yield from files
                return


def _around(file: Path) -> Tree:
    return _with_neighbours(read_tree(file.parent))


def _with_neighbours(tree: Tree) -> Tree:
    """A folder that holds only annotations has its images in a folder beside it."""
    if tree.root.absolute().name.lower() not in ("annotations", "labels"):
        return tree
    beside = [tree.root / ".." / name for name in ("JPEGImages", "images")]
    return Tree(tree.root, tree.files + tuple(file for one in beside if one.is_dir() for file in read_tree(one).files))
