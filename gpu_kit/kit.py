"""What a kit holds, and its one file.

A case is a short program. Its values are numbered: the inputs first, and then the outputs of each
step in turn.
"""

import dataclasses
import hashlib
import json
import math
import pathlib
from typing import Any

import numpy as np

from benchmarks import inputs

ROOT = pathlib.Path(__file__).parents[1]
MAX_BYTES = 40 * 10**6
# In the order of the native enum. NumPy has no bfloat16, so those are held as their bits.
DTYPES = {
    "bool": np.bool_,
    "int32": np.int32,
    "int64": np.int64,
    "float16": np.float16,
    "bfloat16": np.uint16,
    "float32": np.float32,
    "float64": np.float64,
}
# Relative to the largest element. The second is for large cases, whose atomic sums are long.
_TOLERANCES = {
    "float16": (4e-3, 4e-3),
    "bfloat16": (3e-2, 3e-2),
    "float32": (5e-5, 1e-3),
    "float64": (1e-11, 1e-9),
}
# A longer result is known by so many of its elements, and by the sum of all their magnitudes.
_SAMPLES = 4096
# Random values repeat after so many, which is a prime, so that a large input is quick to make.
_PERIOD = 1_000_003


def stored_as(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return np.asarray(values, DTYPES[dtype], order="C")


def as_numbers(stored: np.ndarray) -> np.ndarray:
    return (
        (stored.astype(np.uint32) << 16).view(np.float32) if stored.dtype == np.uint16 else stored
    )


@dataclasses.dataclass
class Input:
    """An `array` of the kit, or made by a function in benchmarks/inputs.py, or else random."""

    dtype: str
    shape: list[int]
    array: str = ""
    made_by: str = ""
    seed: int = 0
    low: float = 0
    high: float = 0
    is_on_host: bool = False


@dataclasses.dataclass
class Result:
    dtype: str
    size: int
    samples: str
    magnitude: float


@dataclasses.dataclass
class Step:
    """A built-in op with its attributes, or a user's kernel with its plan and its source."""

    name: str
    inputs: list[int]
    outputs: list[Result]
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    plan: str = ""
    source: str = ""


@dataclasses.dataclass
class Case:
    name: str
    family: str
    is_large: bool
    # The arguments, the upstream gradient if there is one, and then any constants.
    inputs: list[Input]
    argument_count: int
    steps: list[Step]
    # How many steps give the value. The rest give the gradients.
    value_steps: int
    # The value, and the gradient of each real argument.
    answers: list[Result]
    torch_form: str = ""


@dataclasses.dataclass
class Kit:
    cases: list[Case]
    arrays: Any

    def values_of(self, given: Input) -> np.ndarray:
        if given.array:
            return self.arrays[given.array]
        if given.made_by:
            return stored_as(getattr(inputs, given.made_by)(), given.dtype)
        # This generator, unlike NumPy's newer one, gives the same numbers in every version.
        count = min(math.prod(given.shape), _PERIOD)
        values = np.random.RandomState(given.seed).uniform(given.low, given.high, count)
        return np.resize(stored_as(values, given.dtype), given.shape)

    def keep(self, stored: np.ndarray) -> str:
        """The name under which it can be found. Equal arrays are kept once."""
        name = digest(str((stored.dtype, stored.shape)).encode() + stored.tobytes())
        self.arrays[name] = stored
        return name

    def expect(self, stored: np.ndarray, dtype: str) -> Result:
        return Result(dtype, stored.size, self.keep(_samples_of(stored)), _magnitude_of(stored))

    def flaw(self, found: np.ndarray, result: Result, is_large: bool, slack: float = 1) -> str:
        """What is wrong with it, if anything."""
        if found.size != result.size:
            return f"has {found.size} elements, not {result.size}"
        ours, expected = (
            as_numbers(x).astype(float) for x in (_samples_of(found), self.arrays[result.samples])
        )
        tolerance = slack * _TOLERANCES.get(result.dtype, (0, 0))[is_large]
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
        is_close = np.isclose(ours, expected, 0, tolerance * scale, equal_nan=True)
        if not is_close.all():
            place = np.argmin(is_close)
            return f"has {ours[place]:.9g} for {expected[place]:.9g}, and {(~is_close).sum()} such"
        magnitude, allowed = _magnitude_of(found), tolerance * scale * found.size**0.5
        if not np.isclose(magnitude, result.magnitude, tolerance, allowed, equal_nan=True):
            return f"has magnitudes that sum to {magnitude:.9g}, not {result.magnitude:.9g}"
        return ""

    def save(self, path: pathlib.Path) -> None:
        text = json.dumps(list(map(dataclasses.asdict, self.cases)))
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            np.savez_compressed(file, cases=np.frombuffer(text.encode(), np.uint8), **self.arrays)

    @staticmethod
    def load(path: pathlib.Path) -> "Kit":
        if not path.is_file():
            raise SystemExit(
                f"There is no {path}. Record it with `make gpu-kit`, and copy it here."
            )
        arrays = np.load(path)

        def results(listed: list[Any]) -> list[Result]:
            return [Result(**result) for result in listed]

        cases = [Case(**case) for case in json.loads(arrays["cases"].tobytes())]
        for case in cases:
            raw: Any = case
            case.inputs = [Input(**given) for given in raw.inputs]
            case.steps = [
                Step(**step | {"outputs": results(step["outputs"])}) for step in raw.steps
            ]
            case.answers = results(raw.answers)
        return Kit(cases, arrays)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _samples_of(stored: np.ndarray) -> np.ndarray:
    """Both ends, where the partial chunks and blocks are, and places all over the rest."""
    flat, end = stored.reshape(-1), _SAMPLES // 8
    if flat.size <= _SAMPLES:
        return flat
    places = np.random.RandomState(0).randint(flat.size, size=_SAMPLES - 2 * end)
    return np.concatenate([flat[:end], flat[places], flat[-end:]])


def _magnitude_of(stored: np.ndarray) -> float:
    numbers = as_numbers(stored)
    return float((numbers if numbers.dtype == bool else np.abs(numbers)).sum(dtype=float))
