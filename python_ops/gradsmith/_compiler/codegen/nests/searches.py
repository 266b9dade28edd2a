"""C++ for the two passes of a shared search. Their tiles take rows that lie anywhere."""

from gradsmith._compiler.codegen.nests.tiles import InTiles
from gradsmith._compiler.codegen.nests.writer import length_of
from gradsmith._compiler.graph.scalars import Expr


class _InGatheredTiles(InTiles):
    _row_stride = None

    def _offers(self) -> str:
        """The arguments that both passes take: the extremes, and what fills and runs a tile."""
        program, extremes = self._program, self._program.extremes
        assert extremes
        with self._lambda("pack", f"Int {self._name(program.row)}, auto panel", None):
            self._for_one(list(program.pack.values()))
        self._tile("offer", program.exact, unrolls=program.is_light)
        return f"{self._name(extremes)}, {extremes.data.extents[-1]}, poll, pack, offer"

    def _runner_of(self, kind: str, *fields: object) -> str:
        # Without a loop, a wider tile would only run out of registers.
        fields += (4 if self._program.has_loops else 2,)
        packed = self._name(self._program.panel.count)
        return f"{kind}<T, {', '.join(map(str, fields))}> pairs({packed})"

    @staticmethod
    def _chunks(axis: Expr) -> str:
        return f"Chunks({length_of(*axis.extents)})"


class ByChunks(_InGatheredTiles):
    def _runner(self) -> str:
        return self._runner_of("ChunkExtremes", self._program.combiner)

    def _run(self) -> None:
        axes = ", ".join(map(self._chunks, (self._program.row, self._program.column)))
        self._line(f"pairs.run({axes}, segment, frame.segments, {self._offers()});")


class InShortlists(_InGatheredTiles):
    def _runner(self) -> str:
        assert self._program.selection
        k, largest = self._program.selection.data.top_k
        return self._runner_of("Shortlists", k, str(largest).lower())

    def _run(self) -> None:
        offers, columns = self._offers(), self._chunks(self._program.column)
        self._finish_rows()
        self._line(f"pairs.run({{first, last}}, {columns}, {offers}, finish_rows);")
