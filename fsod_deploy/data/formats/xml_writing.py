"""What the writers of XML share."""

import re
from collections.abc import Sequence
from pathlib import Path

from lxml import etree

from ...errors import FsodError

_NO_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def check_names(classes: Sequence[str]) -> None:
    if name := next(filter(_NO_XML.search, classes), None):
        raise FsodError(f"The class {name!r} has a character that XML cannot hold. Use --format coco.")


def write_xml(root: etree._Element, path: Path, *, declaration: bool) -> None:
    path.write_bytes(etree.tostring(root, encoding="utf-8", xml_declaration=declaration, pretty_print=True))
