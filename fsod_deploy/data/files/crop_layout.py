"""Whether a folder is laid out as crops per class, ROOT/CLASS/*.jpg."""

from ..images import SUFFIXES
from ..problems import listed
from .roles import names_a_role
from .tree import Tree

# Folders of whole images that wait for labels are no classes.
_NO_CLASSES = {"images", "image", "img", "imgs", "jpegimages", "annotations"}
_NOTES = ("readme", "license", "licence", "thumbs.db", "desktop.ini")


def unlike_crops(tree: Tree) -> str | None:
    """What is in the way, if anything. It is empty for a folder that is nothing like one of crops."""
    images = [file.relative_to(tree.root).parts for file in tree.with_suffix(*SUFFIXES)]
    folders = sorted({parts[0] for parts in images if len(parts) > 1})
    if not folders or all(names_a_role(name) or name.lower() in _NO_CLASSES for name in folders):
        return ""
    if named := [name for name in folders if name.lower() in _NO_CLASSES]:
        return f"the folder {named[0]} is not taken for a class. Rename or move it"
    for file in tree.files:
        if file.parent == tree.root if file.suffix.lower() in SUFFIXES else not file.name.lower().startswith(_NOTES):
            return f"{tree.name_of(file)} is no image in a class's folder. Move it away"
    if len(folders) == 1 and all(len(parts) > 2 for parts in images):
        inner = listed(sorted({parts[1] for parts in images}))
        return (
            f"the classes may be {inner}, or {folders[0]} alone. Give {tree.root / folders[0]}, or move its images up"
        )
    return None
