"""Calls of real size for the kernels in tests/cuda that follow the idiom of public projects."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

Size = int | tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Launch:
    """Reals are float32, whatever the kernel declares. A struct or vector is a dict of fields."""

    arguments: list[Any]
    grid: Size
    block: Size
    shared_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Workload:
    """`file` is in tests/cuda, and `options` are further keywords for `gs.cuda_kernel`."""

    file: str
    entry: str
    make: Callable[[np.random.Generator], Launch]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


def _normal(random: np.random.Generator, *shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def _uniform(random: np.random.Generator, low: Any, high: Any, *shape: int) -> np.ndarray:
    return random.uniform(low, high, shape).astype(np.float32)


def _zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.float32)


def _integers(size: int, value: int = 0) -> np.ndarray:
    return np.full(size, value, np.int32)


def _vector(*fields: float) -> dict[str, float]:
    return dict(zip("xyzw", fields, strict=False))


def _layer_norm(random: np.random.Generator) -> Launch:
    rows, width = 4096, 1024
    inputs = _normal(random, rows, width), _uniform(random, 0.5, 1.5, width), _normal(random, width)
    outputs = _zeros(rows, width), _zeros(rows)
    return Launch([*inputs, *outputs, rows, width, 1e-5], rows // 4, (32, 4))


def _packed_softmax(random: np.random.Generator) -> Launch:
    rows, width = 512, 4096
    return Launch([8 * _normal(random, rows, width), width, 0.125], rows, 128)


def _sampled_divergence(random: np.random.Generator) -> Launch:
    latents, samples = 256, 4096
    location, spread = _uniform(random, 0.2, 2, 2, latents)
    noise = _uniform(random, 0.001, 0.999, samples)
    return Launch([location, spread, noise, _zeros(latents), 2.5, 1.5, samples], latents, 256, 1024)


def _gated_recurrence(random: np.random.Generator) -> Launch:
    batch, steps, channels = 2, 100_000, 8
    x, gate = _normal(random, 2, batch, steps, channels)
    rate, state = _uniform(random, -5, 0, channels), _zeros(batch, channels)
    return Launch([x, gate, rate, np.zeros_like(x), state, steps, channels], (1, batch), channels)


def _linear_attention(random: np.random.Generator) -> Launch:
    tokens, heads, size = 2048, 4, 64
    receptance, key, value = 0.3 * _normal(random, 3, 1, tokens, heads, size)
    log_rate, bonus = _uniform(random, -6, -1, *key.shape), _uniform(random, 0, 1, heads, size)
    arguments = [tokens, receptance, key, value, log_rate, bonus, np.zeros_like(value)]
    return Launch(arguments, (heads, 1), size)


def _online_attention(random: np.random.Generator) -> Launch:
    heads, tokens, size = 4, 512, 64
    outputs = _zeros(heads, tokens, size), _zeros(heads, tokens)
    arguments = [*_normal(random, 3, heads, tokens, size), *outputs, tokens, size**-0.5]
    return Launch(arguments, (tokens // 64, heads), 64)


def _add_rms_norm(random: np.random.Generator) -> Launch:
    rows, width = 2048, 2048
    (x, residual), weight = _normal(random, 2, rows, width), _uniform(random, 0.5, 1.5, width)
    arguments = [x, weight, np.zeros_like(x), residual, _zeros(rows), rows, width, 1e-5]
    return Launch(arguments, rows // 4, 128)


def _nucleus(random: np.random.Generator) -> Launch:
    rows, width = 1024, 2048
    logits = -np.sort(2 * _normal(random, rows, width))
    return Launch([logits, np.zeros_like(logits), _integers(rows), width, 0.8, 0.9], rows, 256)


def _routed_experts(random: np.random.Generator) -> Launch:
    n, experts, width = 2048, 8, 128
    tokens, weights = _normal(random, n, width), _normal(random, experts, width, width) / width**0.5
    choices, gates = random.integers(experts, size=n, dtype=np.int32), _uniform(random, 0.2, 1, n)
    arguments = [tokens, weights, choices, gates, _zeros(n, width), _integers(experts)]
    return Launch([*arguments, n, width, width], (n // 256, experts), 256, 1024)


def _hash_grid(random: np.random.Generator) -> Launch:
    n, levels, size = 32768, 12, 2**16
    points, table = _uniform(random, -0.49, 0.49, n, 3), _normal(random, levels, size, 2)
    box = _vector(-0.5, -0.5, -0.5), _vector(16, 16, 16)
    options = {"levels": levels, "table_size": size, "growth": 1.45, "smooth": True}
    return Launch([points, table, _zeros(n, levels, 2), n, *box, options], (n // 256, levels), 256)


def _splat_tiles(random: np.random.Generator) -> Launch:
    n, side, tile = 20_000, 96, 16
    centres, (sx, sy) = _uniform(random, 0, side, n, 2), _uniform(random, 0.6, 1.6, 2, n)
    slant, opacity = _uniform(random, -0.4, 0.4, n), _uniform(random, 0.3, 0.95, n)
    shapes = np.column_stack([sx**-2, slant / (sx * sy), sy**-2, opacity])

    # The splats count as sorted by depth. A tile lists those within three deviations of it.
    reach = tile / 2 + 3 * np.column_stack([sx, sy])
    middles = itertools.product(range(tile // 2, side, tile), repeat=2)
    lists = [np.flatnonzero((np.abs(centres - (x, y)) < reach).all(1)) for y, x in middles]
    ends = np.cumsum([0, *map(len, lists)], dtype=np.int32)
    spans, order = np.column_stack([ends[:-1], ends[1:]]), np.concatenate(lists).astype(np.int32)

    inputs = spans, order, centres, shapes, _uniform(random, 0, 1, n, 3)
    outputs = _zeros(side, side, 3), _zeros(side, side)
    arguments = [*inputs, *outputs, _vector(side, side), _vector(1.0, 1.0, 1.0), 1e-3]
    return Launch(arguments, (side // tile, side // tile), (tile, tile))


def _ray_weights(random: np.random.Generator) -> Launch:
    rays = 8192
    starts = np.cumsum([0, *random.integers(256, size=rays)], dtype=np.int32)
    n = int(starts[-1])
    density, step = _uniform(random, 0, 4, n), _uniform(random, 0.005, 0.02, n)
    return Launch([starts, density, step, _zeros(n), _zeros(rays), rays], rays // 4, 128)


def _distortion_loss(random: np.random.Generator) -> Launch:
    rays, samples = 8192, 192
    weights = _uniform(random, 0, 2 / samples, rays, samples)
    edges = np.sort(_uniform(random, 0, 1, rays, samples + 1))
    return Launch([weights, edges, _zeros(rays), rays, samples], rays // 4, (32, 4))


def _ball_group(random: np.random.Generator) -> Launch:
    n, m, limit = 8192, 1024, 32
    points = _uniform(random, 0, 1, n, 3)
    arguments = [points, points[:m].copy(), _zeros(m, limit, 3), _integers(m), n, m, limit, 0.1]
    return Launch(arguments, m // 4, (32, 4))


def _scatter_pillars(random: np.random.Generator) -> Launch:
    n, side, capacity = 400_000, 400, 2**20
    points = _normal(random, n, 4) * np.array([15, 15, 0.8, 0], np.float32)
    points[:, 3] = _uniform(random, 0, 1, n)
    outputs = _zeros(side**2, 4), _integers(side**2, n), _integers(side**2, -1), _integers(2)
    scratch = _integers(side**2), _integers(capacity, -1)
    box = _vector(-40.0, -40.0, -2.0), _vector(0.2, 0.2, 0.25), _vector(side, side, 16)
    return Launch([points, *outputs, *scratch, n, capacity, *box], 256, 256)


def _rotated_box_loss(random: np.random.Generator) -> Launch:
    n = 2**18
    wanted = _uniform(random, [0, 0, 16, 16, -3], [1024, 1024, 128, 128, 3], n, 5)
    predicted = wanted + _uniform(random, [-8, -8, -8, -8, -2], [8, 8, 8, 8, 2], n, 5)
    return Launch([predicted, wanted, _zeros(n, 3), n], n // 256, 256)


def _interpolate_frames(random: np.random.Generator) -> Launch:
    height, width = 720, 1280
    before, after = _uniform(random, 0, 1, 2, height, width, 3)
    flow = 4 + _normal(random, height, width, 2)
    arguments = [before, after, flow, np.zeros_like(before), height, width, 0.4]
    return Launch(arguments, (width // 32, height // 8), (32, 8))


def _correlation(random: np.random.Generator) -> Launch:
    batch, channels, height, width = 2, 32, 48, 80
    first, second = _normal(random, 2, batch, channels, height, width)
    arguments = [first, second, _zeros(batch, 9, 9, height, width), 1]
    return Launch(arguments, (width // 16, height // 16, batch), (16, 16))


def _template(*arguments: int | str) -> dict[str, Any]:
    return {"template_args": arguments}


WORKLOADS: dict[str, Workload] = {
    "layer_norm": Workload("warps.cu", "layer_norm", _layer_norm),
    "packed_softmax": Workload("warps.cu", "packed_softmax", _packed_softmax),
    "sampled_divergence": Workload("warps.cu", "sampled_divergence", _sampled_divergence),
    "gated_recurrence": Workload("sequences.cu", "gated_recurrence", _gated_recurrence),
    "linear_attention": Workload(
        "sequences.cu", "linear_attention", _linear_attention, _template(64)
    ),
    "online_attention": Workload(
        "sequences.cu", "online_attention", _online_attention, _template(64, 64)
    ),
    "add_rms_norm": Workload("language.cu", "add_rms_norm", _add_rms_norm, _template(32)),
    "nucleus": Workload("language.cu", "nucleus", _nucleus, _template(256, 8)),
    "routed_experts": Workload(
        "language.cu", "routed_experts", _routed_experts, _template("float")
    ),
    "hash_grid": Workload("rendering.cu", "hash_grid", _hash_grid, _template(2)),
    "splat_tiles": Workload("rendering.cu", "splat_tiles", _splat_tiles, _template(16)),
    "ray_weights": Workload("rendering.cu", "ray_weights", _ray_weights),
    "distortion_loss": Workload(
        "rendering.cu", "distortion_loss", _distortion_loss, _template(32, 4)
    ),
    "ball_group": Workload("vision.cu", "ball_group", _ball_group),
    "scatter_pillars": Workload(
        "vision.cu",
        "scatter_pillars",
        _scatter_pillars,
        {"outputs": ("sums", "first_point", "top_voxel", "totals")},
    ),
    "rotated_box_loss": Workload("vision.cu", "rotated_box_loss", _rotated_box_loss),
    "interpolate_frames": Workload(
        "vision.cu", "interpolate_frames", _interpolate_frames, _template(3)
    ),
    "correlation": Workload(
        "extension.cu", "correlation_forward_kernel", _correlation, _template("float")
    ),
}
