"""The exceptions for expected failures. Any other exception is a bug."""


class FsodError(Exception):
    """An expected failure. The message names the file or value, and the next step."""


class ImageError(FsodError):
    """One image cannot be read or answered. Other images are not affected."""


class ParityError(FsodError):
    """An export does not give the run's detections."""


class BusyError(FsodError):
    """A server's queue is full. The request was not run, and may be sent again later."""


def check_format_version(found: object, newest: int, where: object) -> None:
    """Refuse a stored file that this release cannot read."""
    if type(found) is not int or found < 1:
        raise FsodError(f"{where} has no valid format version (found {found!r}). Write it again.")
    if found > newest:
        raise FsodError(
            f"{where} has format version {found}, and this release reads up to {newest}. Upgrade fsod-deploy."
        )
