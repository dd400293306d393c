"""What is wrong with a dataset, gathered in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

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

    def summary(self, by_kind: dict[str, list[str]]) -> list[str]:
        """The first few messages of each kind, and a count of the rest."""
        lines = []
        for messages in by_kind.values():
            lines += messages[:_SHOWN]
            if rest := len(messages[_SHOWN:]):
                lines.append(f"... and {rest:,} more like this. `fsod-deploy inspect {self.source}` lists them all.")
        return lines


def listed(values: Sequence[object], most: int = 8) -> str:
    """A few values for a message."""
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(str, values[:most])) + rest
