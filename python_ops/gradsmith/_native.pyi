from typing import Any

import numpy as np

tensorflow_version: str
compiler: str
cuda_version: str
cuda_architectures: str
max_network_layers: int
max_network_width: int
max_network_features: int

def backends() -> dict[str, bool]: ...
def current_backend() -> str: ...
def use_backend(name: str) -> None: ...
def op_names() -> list[str]: ...
def offer_compiler(compiler: Any) -> None: ...
def run(
    name: str, inputs: list[np.ndarray], attributes: dict[str, Any] = ..., threads: int = 1
) -> list[np.ndarray]: ...
