"""What the headers of generated code must keep to, whatever processor runs the tests."""

import re

from support import ROOT


def test_no_compiler_sees_where_a_mask_of_avx512_came_from():
    """GCC 12 may spill such a mask narrow and load it wide, in a long kernel alone."""
    text = "".join(path.read_text() for path in (ROOT / "ops_cc").rglob("*.h"))
    around = re.findall(r"(sealed\()?_mm512_\w+_mask\(", text)
    assert around and all(around)
