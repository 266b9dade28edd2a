"""Complex tensors on their way into a kernel and out of it, where they are two reals."""

from collections.abc import Iterable

import tensorflow as tf


def split(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    """With the two parts in the place of each complex one."""
    return [part for x in tensors for part in (_split(x) if x.dtype.is_complex else [x])]


def _split(z: tf.Tensor) -> Iterable[tf.Tensor]:
    """From one kernel to the next, they need not be put together."""
    if tf.is_symbolic_tensor(z) and z.op.type == "Complex":
        real, imag = z.op.inputs
        if real.shape.is_fully_defined() and real.shape == imag.shape:
            return real, imag
    return tf.math.real(z), tf.math.imag(z)


def joined(parts: Iterable[tf.Tensor], like: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    """Undoes `split`."""
    rest = iter(parts)
    return [tf.complex(next(rest), next(rest)) if x.dtype.is_complex else next(rest) for x in like]


def as_pairs(x: tf.Tensor) -> tf.Tensor:
    return tf.stack(split([x]), -1) if x.dtype.is_complex else x


def from_pairs(x: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.complex(x[..., 0], x[..., 1]) if like.dtype.is_complex else x
