"""The packages that main.py and the examples need, and Gradsmith itself does not.

`from gradsmith_extras import plt` is `import matplotlib.pyplot as plt`, but if the package is
missing, the program ends with the command that installs it.
"""

import importlib
from typing import Any

_MODULES = {"plt": "matplotlib.pyplot", "pd": "pandas", "scipy": "scipy", "bs4": "bs4"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return importlib.import_module(_MODULES[name])
    except ModuleNotFoundError as error:
        raise SystemExit(
            f'{error.name} is missing. In Gradsmith\'s folder, run: pip install ".[examples]"'
        ) from None
