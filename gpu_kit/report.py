"""A section of Markdown that the docs can take as it is."""

import pathlib

from gpu_kit.native import Card


class Report:
    """Each line is printed and written at once, so that a run cut short leaves what it had."""

    def __init__(self, path: pathlib.Path | None, title: str, card: Card) -> None:
        self._path = path
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("")
        blas = "" if card.has_blas else " There was no cuBLAS."
        self.line(f"## {title}\n\nOn the {card.name}. Kernels came from {card.compiler}.{blas}\n")

    def line(self, text: str) -> None:
        print(text, flush=True)
        if self._path:
            with self._path.open("a", encoding="utf-8") as file:
                print(text, file=file)

    def row(self, *cells: object) -> None:
        self.line("| " + " | ".join(map(str, cells)) + " |")

    def header(self, *columns: str) -> None:
        self.row(*columns)
        self.line("|" + "---|" * len(columns))
