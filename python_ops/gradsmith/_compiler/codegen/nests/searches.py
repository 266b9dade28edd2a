"""C++ for the two passes of a shared search. Their tiles take rows that lie anywhere."""

from gradsmith._compiler.codegen.nests.tiles import InTiles
from gradsmith._compiler.codegen.nests.writer import length_of
from gradsmith._compiler.graph.scalars import Expr


class _InGatheredTiles(InTiles):
    _row_stride = None

    def _offers(self) -> str:
        """The arguments that both passes take: the extremes, and what fills and runs a tile."""
        tiling, extremes = self._tiling, self._tiling.extremes
        assert extremes
        with self._lambda("pack", f"Int {self._name(tiling.row)}, auto panel", None):
            self._block(tiling.pack)
        self._tile("offer", tiling.exact)
        return f"{self._name(extremes)}, {extremes.data.extents[-1]}, poll, pack, offer"

    def _runner_of(self, kind: str, *fields: object) -> str:
        fields += (self._tiling.columns,)
        packed = self._name(self._tiling.sizes[0])
        return f"{kind}<T, {', '.join(map(str, fields))}> pairs({packed})"

    @staticmethod
    def _chunks(axis: Expr) -> str:
        return f"Chunks({length_of(*axis.extents)})"


class ByChunks(_InGatheredTiles):
    def _runner(self) -> str:
        return self._runner_of("ChunkExtremes", self._tiling.combiner)

    def _run(self) -> None:
        axes = ", ".join(map(self._chunks, (self._tiling.row, self._tiling.column)))
        self._line(f"pairs.run({axes}, segment, frame.segments, {self._offers()});")


class InShortlists(_InGatheredTiles):
    def _runner(self) -> str:
        assert self._tiling.selection
        k, largest = self._tiling.selection.data.top_k
        return self._runner_of("Shortlists", k, str(largest).lower())

    def _run(self) -> None:
        offers, columns = self._offers(), self._chunks(self._tiling.column)
        self._finish_rows()
        self._line(f"pairs.run({{first, last}}, {columns}, {offers}, finish_rows);")
