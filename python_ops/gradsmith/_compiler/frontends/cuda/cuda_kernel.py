"""`gradsmith.cuda_kernel`."""

import contextlib
import dataclasses
import inspect
import keyword
import os
import pathlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradsmith._compiler import formats
from gradsmith._compiler.codegen.launch_plan import executable
from gradsmith._compiler.codegen.threads.plain import plain_source
from gradsmith._compiler.frontends.cuda.arguments import Arguments, launch_sizes
from gradsmith._compiler.frontends.cuda.lowered import Lowered
from gradsmith._compiler.frontends.cuda.worker import worker
from gradsmith._compiler.frontends.saving import Frozen, KernelCall, refusing_variables
from gradsmith._compiler.kernels import Kernel, load
from gradsmith._compiler.loops import printing
from gradsmith._compiler.loops.call import Call
from gradsmith._compiler.loops.expressions import FALSE, TRUE, Variable
from gradsmith._compiler.loops.launch import Launch
from gradsmith._compiler.loops.names import Names
from gradsmith._compiler.loops.operators import C_TYPES, DOUBLE, FLOAT
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import Array, Assign, Program, rewritten
from gradsmith._frames import naming_errors
from gradsmith._public import Symbol
from gradsmith._tf.internals import skip_autograph
from gradsmith._tf.kernel_op import run

MAX_BYTES = 4_000_000

_KEYWORDS = {"grid": inspect.Parameter.empty, "block": inspect.Parameter.empty, "shared_bytes": 0}
_IDENTIFIER = re.compile(r"[^\W\d]\w*")
# The name of a type or a constant, or a number. Nothing in it can end the list of arguments.
_TEMPLATE_ARGUMENT = re.compile(r"[\w:*\- ]+(<[\w:*,\- ]*>)?")


@skip_autograph
class CudaKernel:
    """One `__global__` function as a TensorFlow op, with gradients of every order.

    A call takes the arguments in the order of the C parameters, with None for a null pointer. Then
    come `grid` and `block`, each one to three sizes, and `shared_bytes`. It changes no argument,
    and returns the final values of the arrays that the kernel writes.
    """

    def __init__(self, lowered: Lowered, outputs: str | Iterable[str] | None) -> None:
        self.__name__ = lowered.name
        self._program: Program = lowered.program
        self._is_given: dict[Array, Variable] = lowered.is_given
        self._outputs = _chosen(lowered.written, outputs)
        self._kernels: dict[Any, Kernel] = {}
        self._latest: Kernel | None = None

        taken = {*keyword.kwlist, *_KEYWORDS, "name"}
        names = Names(spell=lambda name: name + "_" * (name in taken))
        parameter = inspect.Parameter
        self.__signature__ = inspect.Signature(
            [parameter(names[x], parameter.POSITIONAL_OR_KEYWORD) for x in self._program.parameters]
            + [
                parameter(k, parameter.POSITIONAL_OR_KEYWORD, default=v)
                for k, v in _KEYWORDS.items()
            ]
        )

    def __deepcopy__(self, memo: Any) -> "CudaKernel":
        return self

    def __call__(self, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        if symbolic := [value for value in values if isinstance(value, keras.KerasTensor)]:
            return KernelCall(self._freeze(symbolic, *args, **kwargs).get_config(), name)(*symbolic)
        arguments, inputs, kernel = self._prepare(args, kwargs)
        self._latest = kernel
        results = iter(run(kernel, _cast(inputs, kernel), self.__name__, name))
        outputs = [
            tf.cast(next(results), arguments.tensors[x].dtype) if x in arguments.tensors else None
            for x in self._outputs
        ]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def check_races(self, *args: Any, **kwargs: Any) -> None:
        """Runs a call on the CPU, watching every access to memory that the kernel writes.

        Raises:
            tf.errors.InvalidArgumentError: If two threads touch one element with no barrier between
                them, unless both only read it, or both use atomicAdd. It names both accesses.
        """
        with tf.init_scope(), tf.device("CPU"):
            _, inputs, kernel = self._prepare(args, kwargs, check_races=True)
            run(kernel, [tf.stop_gradient(x) for x in _cast(inputs, kernel)], self.__name__)

    def source(self, target: str = "cpu", gradient: bool = False) -> str:
        """The latest call, or its derived gradient, at one stage of the compiler.

        Args:
            target: "loops" for what one thread does, and "cpu" or "cuda" for the generated code.
                The CUDA stands alone. It is what a GPU runs, but without the checks of each access.
            gradient: Whether to show the gradient of all real arguments.
        """
        if target not in ("loops", "cpu", "cuda"):
            raise ValueError(f"source: the target must be 'loops', 'cpu' or 'cuda', not {target!r}")
        if self._latest is None:
            raise ValueError(f"source: {self.__name__} has not been called yet")
        call = formats.read(self._latest.text)
        assert isinstance(call, Call)
        if gradient:
            reals = [i for i, x in enumerate(call.program.parameters) if x.type.kind == "f"]
            outputs = [i for i, position in enumerate(call.results) if position in reals]
            if not outputs:
                raise ValueError(f"source: {self.__name__} gives no real numbers, so no gradient")
            call = call.gradient(reals, outputs)
        wanted = [True] * len(call.outputs)
        if target == "cpu":
            return executable(call, wanted, cuda=False).source
        launch = Launch.of(call, wanted)
        if target == "loops":
            return printing.show([binding.value for binding in launch.bindings], launch.body)
        return plain_source(launch, self.__name__)

    def _freeze(self, given: list[keras.KerasTensor], /, *args: Any, **kwargs: Any) -> Frozen:
        """The call with these arguments, as a function of those that are `given`."""
        with refusing_variables(self.__name__):
            arguments, inputs, kernel = self._prepare(args, kwargs)
        outputs = [None for x in self._outputs if x in arguments.tensors]
        structure = tuple(outputs) if len(outputs) > 1 else None
        return Frozen.of(kernel.text, self.__name__, given, inputs, structure)

    def _prepare(
        self, args: Any, kwargs: Any, check_races: bool = False
    ) -> tuple[Arguments, list[Any], Kernel]:
        with naming_errors(self.__name__):
            bound = self.__signature__.bind(*args, **kwargs)
            bound.apply_defaults()
            *values, grid, block, shared_bytes = bound.args
            if any(isinstance(value, Symbol) for value in values):
                raise TypeError("a CUDA kernel cannot be called inside a gs.kernel")
            arguments = Arguments.of(self.__name__, self._program.parameters, values)
            sizes, flat = launch_sizes(grid, block, shared_bytes)
            if not any(x in arguments.tensors for x in self._outputs):
                raise ValueError("every pointer that it returns is None")
        key = (tuple(arguments.tensors), arguments.is_wide, flat, check_races)
        if key not in self._kernels:
            self._kernels[key] = self._specialized(*key)
        return arguments, [*arguments.tensors.values(), sizes], self._kernels[key]

    def _specialized(
        self,
        given: Sequence[Variable | Array],
        is_wide: bool,
        flat: Sequence[bool],
        check_races: bool,
    ) -> Kernel:
        # A null pointer is an array of no elements, so that any access through it is an overrun.
        nulls = {x: Array(x.name, x.type, "local", 0) for x in self._is_given if x not in given}

        def without_nulls(statement: Any) -> list[Any]:
            fields = {x: getattr(statement, x, None) for x in ("array", "source")}
            changed = {field: nulls[array] for field, array in fields.items() if array in nulls}
            return [dataclasses.replace(statement, **changed)]

        facts = [Assign(flag, FALSE if x in nulls else TRUE) for x, flag in self._is_given.items()]
        body = facts + rewritten(self._program.body, without_nulls)
        program = Program(given, simplified(body, [], keep_accesses=True))
        results = [given.index(x) for x in self._outputs if x in given]
        call = Call(program, flat, results, check_races=check_races)
        return load(formats.write_loops(call, {FLOAT: DOUBLE} if is_wide else {}))


def _cast(inputs: Sequence[tf.Tensor], kernel: Kernel) -> list[tf.Tensor]:
    pairs = zip(inputs, kernel.input_types, strict=True)
    return [x if x.dtype == dtype else tf.cast(x, dtype) for x, dtype in pairs]


def _chosen(written: Sequence[Array], outputs: str | Iterable[str] | None) -> list[Array]:
    if outputs is None:
        return list(written)
    by_name = {array.name: array for array in written}
    names = (
        list(outputs)
        if isinstance(outputs, Iterable) and not isinstance(outputs, str)
        else [outputs]
    )
    if not names or any(name not in list(by_name) or names.count(name) > 1 for name in names):
        raise ValueError(
            f"outputs must name some of the pointers that the kernel writes, {list(by_name)}, and "
            f"each once, not {names}"
        )
    return [by_name[name] for name in names]


def _spelled(value: Any) -> str:
    """A template's argument or a macro's value, in C++."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, str | int | float | np.number):
        return str(value)
    with contextlib.suppress(TypeError, KeyError):
        return C_TYPES[np.dtype(tf.as_dtype(value).as_numpy_dtype)]
    raise TypeError(f"{value!r:.60} is no number, text, or type of a scalar")


def _checked(pattern: re.Pattern[str], text: Any, what: str) -> str:
    if not isinstance(text, str) or not pattern.fullmatch(text):
        raise ValueError(f"{text!r:.60} is not {what}")
    return text


def cuda_kernel(
    source: str | os.PathLike[str],
    *,
    entry: str | None = None,
    template_args: Sequence[Any] = (),
    defines: Mapping[str, Any] | None = None,
    outputs: str | Iterable[str] | None = None,
) -> CudaKernel:
    """Makes an op of a CUDA kernel, and derives its gradients. It runs on the CPU too.

    Args:
        source: CUDA source, or the `pathlib.Path` of a file. Host code in it is passed over.
        entry: The name of the kernel, if there are several.
        template_args: For a template: numbers, names of C++ types, or dtypes.
        defines: Macros, by name. None as a value defines one as 1.
        outputs: The pointers whose final values a call returns. The default is all that it writes.

    Raises:
        ValueError: For anything that is not supported, with its line and column.
    """
    with naming_errors("cuda_kernel", with_line=False):
        if isinstance(source, str):
            file, text = "<source>.cu", source.encode(errors="replace")
        elif isinstance(source, os.PathLike):
            with open(file := str(pathlib.Path(source).absolute()), "rb") as stream:
                text = stream.read(MAX_BYTES + 1)
        else:
            raise TypeError(f"the source must be text or a pathlib.Path, not {source!r:.60}")
        if len(text) > MAX_BYTES:
            raise ValueError(f"the source may have at most {MAX_BYTES:,} bytes")
        if not isinstance(entry, str | None) or not isinstance(defines, Mapping | None):
            raise TypeError(f"entry must be text and defines a dict, not {(entry, defines)!r:.80}")
        listed = template_args if isinstance(template_args, list | tuple) else [template_args]
        arguments = [
            _checked(_TEMPLATE_ARGUMENT, _spelled(x), "a template argument") for x in listed
        ]
        macros = {
            _checked(_IDENTIFIER, name, "the name of a macro"): _checked(
                re.compile(r"[^\r\n\0]*"), _spelled(1 if value is None else value), "one line"
            )
            for name, value in (defines or {}).items()
        }
        return CudaKernel(worker.read(file, text, macros, entry, arguments), outputs)
