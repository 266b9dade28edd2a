"""Puts the functions of a kernel's nests into one source. Equal nests share one."""

import hashlib
from collections.abc import Sequence

from gradsmith._compiler.codegen.executable import COLD
from gradsmith._compiler.codegen.nests.writer import C_TYPES, Function, Writer
from gradsmith._compiler.schedule.statements import Lowered


def emit(
    lowered: Lowered, writers: Sequence[Writer], header: str
) -> tuple[str, list[tuple[str, Function]]]:
    """The source, and for each nest its function with the name of that."""
    real = C_TYPES[lowered.compute_type]
    lines = [
        f'#include "{header}"',
        "",
        "namespace gs::GS_TARGET {",
        "",
        f"using T = {real};",
        "using Real = Types<T>::Real;",
        "using Int = Types<T>::Int;",
        "using Bool = Types<T>::Bool;",
    ]
    functions = [writer.function() for writer in writers]
    hot = {x.key for x, writer in zip(functions, writers, strict=True) if not writer.is_cold}
    names: dict[str, str] = {}
    for key, body, *_ in (x for x in functions if x.key not in names):
        mark = COLD * (key not in hot)
        names[key] = "nest_" + hashlib.sha256((real + mark + key).encode()).hexdigest()[:20]
        lines += ["", f"GS_NEST({names[key]}) {mark}{body}"]
    lines += ["", "}  // namespace gs::GS_TARGET", ""]
    return "\n".join(lines), [(names[x.key], x) for x in functions]
