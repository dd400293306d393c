"""What is wrong with a dataset, gathered in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import FsodError
from ..progress import log

IN_MEMORY = Path("<records>")  # the source of labels that no file holds
_SHOWN = 3


@dataclass
class Problems:
    """Messages by kind. An error stops every command but `inspect`; after a warning, work goes on soundly."""

    source: Path
    errors: dict[str, list[str]] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)

    def error(self, kind: str, message: str) -> None:
        self.errors.setdefault(kind, []).append(f"{self.source}: {message}")

    def warn(self, kind: str, message: str) -> None:
        self.warnings.setdefault(kind, []).append(f"{self.source}: {message}")

    def failure(self, kind: str, error: Exception) -> None:
        """An error whose message names its own file."""
        self.errors.setdefault(kind, []).append(str(error))

    def of(self, file: Path) -> "Problems":
        """The same collection, for messages about one of several files."""
        return Problems(file, self.errors, self.warnings)

    def settle(self) -> tuple[str, ...]:
        """Raise the errors, or else log and return the warnings."""
        if self.errors:
            raise FsodError("\n".join(self._summary(self.errors)))
        warnings = tuple(self._summary(self.warnings))
        for warning in warnings:
            log.warning("%s", warning)
        return warnings

    def _summary(self, by_kind: dict[str, list[str]]) -> list[str]:
        """The first few messages of each kind, and a count of the rest."""
        lines = []
        for messages in by_kind.values():
            lines += messages[:_SHOWN]
            if rest := len(messages[_SHOWN:]):
                hint = "" if self.source == IN_MEMORY else f" `fsod-deploy inspect {self.source}` lists them all."
                lines.append(f"... and {rest:,} more like this.{hint}")
        return lines


def listed(values: Sequence[object], most: int = 8) -> str:
    """A few values for a message."""
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(str, values[:most])) + rest
