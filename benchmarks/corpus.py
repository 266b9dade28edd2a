"""Functions of public libraries, as they are imported, with inputs of the sizes that they meet.

They were chosen by what people use, before any was timed. `make libraries` installs them. Each case
takes `n`, the number of items, which the tests make small.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

ITEMS = 100_000


class Case(NamedTuple):
    function: Callable[..., Any]
    inputs: list[tf.Tensor]


class Draws:
    def __init__(self, dtype: str) -> None:
        self._random, self.dtype = np.random.default_rng(0), dtype

    def normal(self, *shape: int) -> tf.Tensor:
        return tf.constant(self._random.normal(size=shape), self.dtype)

    def between(self, low: float, high: float, *shape: int) -> tf.Tensor:
        return tf.constant(self._random.uniform(low, high, shape), self.dtype)

    def positive(self, *shape: int) -> tf.Tensor:
        return self.between(0.5, 5, *shape)

    def fraction(self, *shape: int) -> tf.Tensor:
        return self.between(0.02, 0.98, *shape)

    def unit(self, *shape: int) -> tf.Tensor:
        return tf.math.l2_normalize(self.normal(*shape), -1)

    def simplex(self, *shape: int) -> tf.Tensor:
        return tf.nn.softmax(self.normal(*shape))

    def counts(self, most: int, *shape: int) -> tf.Tensor:
        return tf.floor(self.between(0, most, *shape))

    def images(self, n: int) -> tf.Tensor:
        side = max(12, round((n / 2) ** 0.5))
        return self.fraction(8, side, side, 3)


def cloud_size(n: int) -> int:
    """Of a set whose pairs are the work."""
    return round(6.5 * n**0.5)


def geometry(draw: Draws, n: int) -> dict[str, Case]:
    from tensorflow_graphics.geometry.representation import point, triangle
    from tensorflow_graphics.geometry.transformation import (
        axis_angle,
        euler,
        linear_blend_skinning,
        quaternion,
        rotation_matrix_3d,
    )
    from tensorflow_graphics.math.interpolation import slerp, trilinear
    from tensorflow_graphics.nn.loss import chamfer_distance, hausdorff_distance

    def points() -> tf.Tensor:
        return draw.normal(n, 3)

    def turns() -> tf.Tensor:
        return draw.unit(n, 4)

    def rotations(count: int) -> tf.Tensor:
        return rotation_matrix_3d.from_quaternion(draw.unit(count, 4))

    clouds = [draw.normal(cloud_size(n), 3) for _ in range(2)]
    return {
        "quaternion.rotate": Case(quaternion.rotate, [points(), turns()]),
        "quaternion.multiply": Case(quaternion.multiply, [turns(), turns()]),
        "quaternion.from_rotation_matrix": Case(quaternion.from_rotation_matrix, [rotations(n)]),
        "rotation_matrix_3d.from_euler": Case(rotation_matrix_3d.from_euler, [points()]),
        "rotation_matrix_3d.from_axis_angle": Case(
            rotation_matrix_3d.from_axis_angle, [draw.unit(n, 3), draw.normal(n, 1)]
        ),
        "axis_angle.rotate": Case(
            axis_angle.rotate, [points(), draw.unit(n, 3), draw.normal(n, 1)]
        ),
        "euler.from_quaternion": Case(
            euler.from_quaternion, [quaternion.from_euler(draw.between(-1.2, 1.2, n, 3))]
        ),
        "slerp.interpolate": Case(slerp.interpolate, [turns(), turns(), draw.fraction(n, 1)]),
        "triangle.normal": Case(triangle.normal, [points(), points(), points()]),
        "point.distance_to_ray": Case(point.distance_to_ray, [points(), points(), draw.unit(n, 3)]),
        "linear_blend_skinning.blend": Case(
            linear_blend_skinning.blend,
            [draw.normal(n // 10, 3), draw.simplex(n // 10, 24), rotations(24), draw.normal(24, 3)],
        ),
        "trilinear.interpolate": Case(
            trilinear.interpolate, [draw.normal(32, 32, 32, 4), draw.between(0, 31, n, 3)]
        ),
        "chamfer_distance.evaluate": Case(chamfer_distance.evaluate, clouds),
        "hausdorff_distance.evaluate": Case(hausdorff_distance.evaluate, clouds),
    }


def rendering(draw: Draws, n: int) -> dict[str, Case]:
    from tensorflow_graphics.image.color_space import srgb
    from tensorflow_graphics.math import spherical_harmonics
    from tensorflow_graphics.rendering.camera import perspective
    from tensorflow_graphics.rendering.light import point_light
    from tensorflow_graphics.rendering.reflectance import blinn_phong, lambertian, phong
    from tensorflow_graphics.rendering.volumetric import ray_radiance

    def surface() -> list[tf.Tensor]:
        return [*(draw.unit(n, 3) for _ in range(3)), draw.positive(n, 1), draw.fraction(n, 3)]

    def lit(radiance: Any, light: Any, position: Any, normal: Any, eye: Any, albedo: Any) -> Any:
        def brdf(incoming: Any, outgoing: Any, normal: Any) -> Any:
            return lambertian.brdf(incoming, outgoing, normal, albedo)

        return point_light.estimate_radiance(radiance, light, position, normal, eye, brdf)

    def harmonics(theta: Any, phi: Any) -> Any:
        degrees, orders = spherical_harmonics.generate_l_m_permutations(2)
        shape = [theta.shape[0], 9]
        degrees, orders = (tf.broadcast_to(x, shape) for x in (degrees, orders))
        return spherical_harmonics.evaluate_spherical_harmonics(degrees, orders, theta, phi)

    lights = [draw.positive(3), draw.normal(3) + 4, draw.normal(n, 3), draw.unit(n, 3)]
    return {
        "perspective.project": Case(
            perspective.project, [draw.positive(n, 3), draw.positive(n, 2), draw.normal(n, 2)]
        ),
        "phong.brdf": Case(phong.brdf, surface()),
        "blinn_phong.brdf": Case(blinn_phong.brdf, surface()),
        "point_light.estimate_radiance": Case(lit, [*lights, draw.normal(3) + 4, draw.fraction(3)]),
        "evaluate_spherical_harmonics": Case(
            harmonics, [draw.between(0.2, 2.9, n // 10, 1), draw.between(0, 6, n // 10, 1)]
        ),
        "ray_radiance.compute_radiance": Case(
            ray_radiance.compute_radiance,
            [draw.fraction(n // 25, 64, 4), draw.fraction(n // 25, 64) / 10],
        ),
        "srgb.from_linear_rgb": Case(srgb.from_linear_rgb, [draw.images(n)]),
    }


def probability(draw: Draws, n: int) -> dict[str, Case]:
    import gpflow
    import tensorflow_probability as tfp

    tfd, rows = tfp.distributions, n // 10

    def log_prob(distribution: Callable[..., Any], *inputs: tf.Tensor) -> Case:
        return Case(lambda x, *parameters: distribution(*parameters).log_prob(x), list(inputs))

    def mixture(logits: Any, means: Any, scales: Any) -> Any:
        components = tfd.MultivariateNormalDiag(means, scales)
        return tfd.MixtureSameFamily(tfd.Categorical(logits), components)

    def beta_divergence(a: Any, b: Any, c: Any, d: Any) -> Any:
        return tfd.kl_divergence(tfd.Beta(a, b), tfd.Beta(c, d))

    def spline(x: Any, widths: Any, heights: Any, slopes: Any) -> Any:
        return tfp.bijectors.RationalQuadraticSpline(widths, heights, slopes).forward(x)

    def covariance(kind: Any) -> Case:
        with gpflow.config.as_context(gpflow.config.Config(float=np.dtype(draw.dtype).type)):
            kernel = kind(lengthscales=[1.0, 2.0, 0.5, 1.5])
        return Case(kernel.K, [draw.normal(cloud_size(n) // 2, 4) for _ in range(2)])

    normal, positive = (lambda: draw.normal(n, 4)), (lambda: draw.positive(n, 4))
    return {
        "Normal.log_prob": log_prob(tfd.Normal, normal(), normal(), positive()),
        "StudentT.log_prob": log_prob(tfd.StudentT, normal(), positive(), normal(), positive()),
        "Gamma.log_prob": log_prob(tfd.Gamma, positive(), positive(), positive()),
        "Beta.log_prob": log_prob(tfd.Beta, draw.fraction(n, 4), positive(), positive()),
        "Dirichlet.log_prob": log_prob(tfd.Dirichlet, draw.simplex(n, 8), draw.positive(n, 8)),
        "NegativeBinomial.log_prob": log_prob(
            tfd.NegativeBinomial, draw.counts(20, n, 4) + 1, positive(), normal()
        ),
        "VonMises.log_prob": log_prob(tfd.VonMises, normal(), normal(), positive()),
        "MixtureSameFamily.log_prob": log_prob(
            mixture, draw.normal(rows, 3), draw.normal(32), draw.normal(32, 3), draw.positive(32, 3)
        ),
        "kl_divergence of Betas": Case(beta_divergence, [positive() for _ in range(4)]),
        "RationalQuadraticSpline.forward": Case(
            spline,
            [
                draw.between(-1.1, 1.1, n),
                *(2 * draw.simplex(n, 8) for _ in range(2)),
                draw.positive(n, 7),
            ],
        ),
        "SquaredExponential.K": covariance(gpflow.kernels.SquaredExponential),
        "Matern52.K": covariance(gpflow.kernels.Matern52),
    }


def images(draw: Draws, n: int) -> dict[str, Case]:
    def pair() -> list[tf.Tensor]:
        return [draw.images(n), draw.images(n)]

    return {
        "tf.image.ssim": Case(lambda a, b: tf.image.ssim(a, b, 1.0), pair()),
        "tf.image.psnr": Case(lambda a, b: tf.image.psnr(a, b, 1.0), pair()),
        "tf.image.total_variation": Case(tf.image.total_variation, [draw.images(n)]),
        "tf.image.per_image_standardization": Case(
            tf.image.per_image_standardization, [draw.images(n)]
        ),
        "keras.ops.image.rgb_to_grayscale": Case(
            keras.ops.image.rgb_to_grayscale, [draw.images(n)]
        ),
    }


def losses(draw: Draws, n: int) -> dict[str, Case]:
    rows, of, compute_ciou = n // 10, keras.losses, keras.utils.bounding_boxes.compute_ciou

    def boxes() -> tf.Tensor:
        corners = draw.normal(n, 2)
        return tf.concat([corners, corners + draw.positive(n, 2)], -1)

    def reals() -> list[tf.Tensor]:
        return [draw.normal(rows, 100), draw.normal(rows, 100)]

    def classes() -> list[tf.Tensor]:
        return [draw.simplex(rows, 100), draw.simplex(rows, 100)]

    return {
        "binary_focal_crossentropy": Case(
            of.binary_focal_crossentropy, [draw.counts(2, rows, 100), draw.fraction(rows, 100)]
        ),
        "categorical_crossentropy": Case(of.categorical_crossentropy, classes()),
        "kl_divergence": Case(of.kl_divergence, classes()),
        "huber": Case(of.huber, reals()),
        "cosine_similarity": Case(of.cosine_similarity, reals()),
        "compute_ciou": Case(
            functools.partial(compute_ciou, bounding_box_format="xyxy"), [boxes(), boxes()]
        ),
    }


def layers(draw: Draws, n: int) -> dict[str, Case]:
    def layer(kind: Any, *inputs: tf.Tensor, **options: Any) -> Case:
        built = kind(dtype=draw.dtype, **options)
        built(*inputs)
        return Case(built, list(inputs))

    keras.utils.set_random_seed(0)
    length = max(4, round(n**0.5 / 5))
    tokens = draw.normal(max(2, n // 3000), 128, 256)
    additive = keras.layers.AdditiveAttention(dtype=draw.dtype)
    sequences = [draw.normal(8, length, 64) for _ in range(2)]
    additive(sequences)
    return {
        "LayerNormalization": layer(keras.layers.LayerNormalization, tokens),
        "GroupNormalization": layer(keras.layers.GroupNormalization, tokens),
        "AdditiveAttention": Case(lambda query, value: additive([query, value]), sequences),
        "activations.gelu": Case(keras.activations.gelu, [tokens]),
        "activations.mish": Case(keras.activations.mish, [tokens]),
    }


FAMILIES = [geometry, rendering, probability, images, losses, layers]
