"""What `serve` adds to its own copy of each Python step, so that stored steps of any age have it."""

from pathlib import Path

from ...runtime import ADMITTED, TICKET

MARKS, GONE = "marks", "gone"  # folders in the server's scratch folder


def extend_step(step: Path, scratch: Path) -> None:
    """Append to the `model.py` in that folder."""
    calls = {
        "activity_mark.py": f"mark_activity(TritonPythonModel, {str(scratch / MARKS)!r})",
        "gone_clients.py": f"skip_gone_clients(TritonPythonModel, {str(scratch / GONE)!r}, {TICKET!r}, {ADMITTED!r})",
    }
    with (step / "model.py").open("a", encoding="utf-8") as file:
        for source, call in calls.items():
            file.write(f"\n{Path(__file__).with_name(source).read_text(encoding='utf-8')}\n{call}\n")
