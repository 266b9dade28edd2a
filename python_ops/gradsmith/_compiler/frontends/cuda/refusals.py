"""What reading refuses. It goes on after a refusal, so that one message can list them all."""

from typing import Any

_MAX_LISTED = 20


class Unsupported(Exception):
    """Whoever catches this knows the place in the source that is to blame."""


class OverLimit(Unsupported):
    """Reading ends here."""


class Consequence(Unsupported):
    """It likely follows from another refusal, so it is told only if there is none."""


class Refusals:
    def __init__(self) -> None:
        # By file, line, column and message: the place in the source.
        self._causes: dict[tuple[str, int, int, str], Any] = {}
        self._consequences: dict[tuple[str, int, int, str], Any] = {}

    def __bool__(self) -> bool:
        return bool(self._causes or self._consequences)

    def add(self, location: Any, reason: Unsupported | str) -> None:
        found = self._consequences if isinstance(reason, Consequence) else self._causes
        found[str(location.file), location.line, location.column, str(reason)] = location

    def error(self, quoted: Any) -> ValueError:
        """`quoted(location, message)` says one of them."""
        found = self._causes or self._consequences
        lines = [quoted(found[key], key[-1]) for key in sorted(found)[:_MAX_LISTED]]
        if len(found) > _MAX_LISTED:
            lines.append(f"and {len(found) - _MAX_LISTED:,} more")
        return ValueError("\n".join(lines))
