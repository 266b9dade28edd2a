"""`gradsmith.cuda_kernel`."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import keyword
import os
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradsmith._compiler import formats
from gradsmith._compiler.codegen.launch_plan import executable
from gradsmith._compiler.codegen.threads.plain import plain_source
from gradsmith._compiler.frontends.cuda.arguments import Arguments, by_position
from gradsmith._compiler.frontends.cuda.launch_sizes import launch_sizes
from gradsmith._compiler.frontends.cuda.lowered import Choices, Lowered
from gradsmith._compiler.frontends.cuda.variants import Variant, chosen_outputs
from gradsmith._compiler.frontends.cuda.worker import worker
from gradsmith._compiler.frontends.own_gradient import with_own_gradient, wrong_count
from gradsmith._compiler.frontends.saving import Frozen, KernelCall, refusing_variables, unsavable
from gradsmith._compiler.kernels import Kernel
from gradsmith._compiler.loops import printing
from gradsmith._compiler.loops.call import Call
from gradsmith._compiler.loops.launch import Launch
from gradsmith._compiler.loops.names import Names
from gradsmith._compiler.loops.operators import C_TYPES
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

    def __init__(
        self,
        read: Callable[[Choices], Lowered],
        outputs: str | Iterable[str] | None,
        check_races: bool,
    ) -> None:
        lowered = read(())
        self.__name__ = lowered.name
        self._read = read
        self._variant_of = functools.partial(
            Variant, outputs=chosen_outputs(lowered, outputs), checks_gradients=check_races
        )
        self._variants: dict[Choices, Variant] = {(): self._variant_of(lowered)}
        self._gradient: Callable[..., Any] | None = None
        self._latest: Kernel | None = None

        taken = {*keyword.kwlist, *_KEYWORDS, "name"}
        names = Names(spell=lambda name: name + "_" * (name in taken))
        parameter = functools.partial(
            inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD
        )
        own = [parameter(names.fresh(x.name)) for x in lowered.declared]
        launch = [parameter(name, default=value) for name, value in _KEYWORDS.items()]
        self.__signature__ = inspect.Signature(own + launch)

    def __deepcopy__(self, memo: Any) -> "CudaKernel":
        return self

    def __call__(self, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        if symbolic := [x for x in _leaves([args, kwargs]) if isinstance(x, keras.KerasTensor)]:
            return KernelCall(self._freeze(symbolic, *args, **kwargs).get_config(), name)(*symbolic)
        call = self._prepare(args, kwargs)
        self._latest = call.kernel
        inputs = list(map(tf.stop_gradient, call.inputs)) if self._gradient else call.inputs
        results = run(call.kernel, _cast(inputs, call.kernel), self.__name__, name)
        given = call.arguments.tensors
        results = [tf.cast(y, given[i].dtype) for y, i in zip(results, call.returned, strict=True)]
        return call.nested(self._with_own_gradient(call, results) if self._gradient else results)

    def gradient(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A decorator that replaces the derived gradient.

        `function(upstream, outputs, *arguments)` returns a gradient or None for each argument of
        the C function. It is ordinary TensorFlow code, and may call kernels. It also gets `grid`,
        `block` and `shared_bytes`, if it has parameters of those names.
        """
        self._gradient = function
        return function

    def check_races(self, *args: Any, **kwargs: Any) -> None:
        """Runs a call, and looks for races as each of its gradients would.

        Raises:
            tf.errors.InvalidArgumentError: If two threads touch one element with no barrier between
                them, unless both only read it, both use atomics, or both store the same value. It
                names both accesses.
        """
        with tf.init_scope():
            call = self._prepare(args, kwargs, check_races=True)
            inputs = _cast(list(map(tf.stop_gradient, call.inputs)), call.kernel)
            run(call.kernel, inputs, self.__name__)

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
        if self._gradient:
            raise unsavable(self.__name__, "its own gradient")
        with refusing_variables(self.__name__):
            call = self._prepare(args, kwargs)
        present = (x for x in call.nested(call.returned, as_tuple=True) if x is not None)
        structure = tf.nest.map_structure(lambda _: None, tuple(present))
        structure = structure if len(structure) > 1 else structure[0]
        return Frozen.of(call.kernel.text, self.__name__, given, call.inputs, structure)

    def _prepare(self, args: Any, kwargs: Any, check_races: bool = False) -> "_Prepared":
        with naming_errors(self.__name__):
            bound = self.__signature__.bind(*args, **kwargs)
            bound.apply_defaults()
            *values, grid, block, shared_bytes = bound.args
            if any(isinstance(value, Symbol) for value in _leaves(values)):
                raise TypeError("a CUDA kernel cannot be called inside a gs.kernel")
            variant = self._variant_for(values)
            arguments = Arguments.of(self.__name__, variant.declared, values)
            sizes, flat = launch_sizes(grid, block, shared_bytes)
            if not (returned := variant.returned(arguments.tensors)):
                raise ValueError("every pointer that it returns is None")
        types = arguments.is_wide, arguments.widened
        kernel = variant.kernel(tuple(arguments.tensors), *types, flat, check_races)
        inputs = [*arguments.tensors.values(), sizes]
        return _Prepared(bound, variant, arguments, inputs, kernel, returned)

    def _variant_for(self, values: Sequence[Any]) -> Variant:
        choices: Choices = ()
        while more := Arguments.choices(self._variants[choices].declared, values):
            if (choices := choices + more) not in self._variants:
                self._variants[choices] = self._variant_of(self._read(choices))
        return self._variants[choices]

    def _with_own_gradient(self, call: "_Prepared", results: list[tf.Tensor]) -> list[tf.Tensor]:
        function: Any = self._gradient
        declared, tensors = call.variant.declared, call.arguments.tensors
        reals = {i: x for i, x in tensors.items() if x.dtype.is_floating}
        asked = _KEYWORDS.keys() & inspect.signature(function).parameters.keys()
        launch = {name: call.bound.arguments[name] for name in asked}

        def gradients_of(*flat: list[tf.Tensor]) -> list[Any]:
            given = map(call.arguments.nested, declared, call.bound.args)
            found = function(*map(call.nested, flat), *given, **launch)
            found = list(found) if isinstance(found, list | tuple) else [found]
            unanswered = {leaf.position for x in declared[len(found) :] for leaf in x.leaves()}
            if unanswered & reals.keys() or any(x is not None for x in found[len(declared) :]):
                raise wrong_count(self.__name__, len(declared), len(found))
            gradients = dict(itertools.chain(*map(by_position, declared, found)))
            return [_like(x, gradients[i]) if i in gradients else None for i, x in reals.items()]

        return with_own_gradient(results, list(reals.values()), gradients_of)


@dataclasses.dataclass
class _Prepared:
    bound: inspect.BoundArguments
    variant: Variant
    arguments: Arguments
    inputs: list[Any]
    kernel: Kernel
    # The positions of the arrays that the op gives.
    returned: list[int]

    def nested(self, results: Sequence[Any], as_tuple: bool = False) -> Any:
        """As a call gives them: None for a null pointer, and a tuple for a list or for several."""
        found = dict(zip(self.returned, results, strict=True))
        outputs = tf.nest.map_structure(found.get, tuple(self.variant.outputs))
        return outputs if as_tuple or len(outputs) > 1 else outputs[0]


def _leaves(value: Any) -> Iterator[Any]:
    """Lists of numbers may be long, so this looks only into those that hold something else."""
    if isinstance(value, Mapping):
        value = tuple(value.values())
    if not isinstance(value, list | tuple):
        yield value
    elif isinstance(value, tuple) or not all(isinstance(x, int | float) for x in value[:1]):
        yield from (leaf for item in value for leaf in _leaves(item))


def _like(argument: tf.Tensor, gradient: Any) -> tf.Tensor:
    """A kernel sees its arrays flat, so a gradient that one gives may be so too."""
    return tf.reshape(tf.cast(gradient, argument.dtype), tf.shape(argument))


def _cast(inputs: Sequence[tf.Tensor], kernel: Kernel) -> list[tf.Tensor]:
    pairs = zip(inputs, kernel.input_types, strict=True)
    return [x if x.dtype == dtype else tf.cast(x, dtype) for x, dtype in pairs]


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
    check_races: bool = True,
) -> CudaKernel:
    """Makes an op of a CUDA kernel, and derives its gradients. It runs on the CPU too.

    Args:
        source: CUDA source, or the `pathlib.Path` of a file. Host code in it is passed over.
        entry: The name of the kernel, if there are several.
        template_args: For a template: numbers, names of C++ types, or dtypes.
        defines: Macros, by name. None as a value defines one as 1.
        outputs: The pointers whose final values a call returns. The default is all that it writes.
        check_races: Whether a gradient first looks for races.

    Raises:
        ValueError: For all that is not supported, each with its line and column.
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
        read = functools.partial(worker.read, file, text, macros, entry, arguments)
        return CudaKernel(read, outputs, bool(check_races))
