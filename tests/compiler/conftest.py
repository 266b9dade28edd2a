"""Lets the compiler be imported by itself. Importing TensorFlow here is an error."""

import os
import pathlib
import sys
import types

os.environ.setdefault("GRADSMITH_VERIFY", "1")
package = sys.modules["gradsmith"] = types.ModuleType("gradsmith")
package.__path__ = [str(pathlib.Path(__file__).parents[2] / "python_ops/gradsmith")]
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "gradsmith._native"]))
