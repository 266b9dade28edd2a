"""Lets the compiler be imported by itself. Importing TensorFlow here is an error."""

import pathlib
import sys
import types

package = sys.modules["gradsmith"] = types.ModuleType("gradsmith")
package.__path__ = [str(pathlib.Path(__file__).parents[2] / "python_ops/gradsmith")]
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "gradsmith._native"]))
