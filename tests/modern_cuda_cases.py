"""CUDA kernels in the idiom of public projects, each with a call and its mathematics in NumPy.

Where a kernel has branches, its reference asserts that the inputs reach them and avoid their edges.
"""

import itertools

import numpy as np
import scipy.ndimage
import scipy.special
import scipy.stats
from cuda_cases import CASES, case, signed

__all__ = ["CASES"]

MARGIN = 2e-3


def uniform(low, high, *shape, seed=0):
    """Unlike a tuple in `case`, these do not change when other cases are added."""
    return np.random.default_rng(seed).uniform(low, high, shape)


def vector(*fields):
    return dict(zip("xyzw", fields, strict=False))


def as_array(fields):
    return np.array([fields[name] for name in "xyzw" if name in fields])


def is_clear_of(values, edge):
    return np.abs(values - edge).min() > MARGIN


def is_off_the_grid(values):
    return is_clear_of(values, np.round(values))


@case("warps.cu", signed(3, 16), (16,), (16,), (3, 16), (3,), 3, 16, 0.01, grid=2, block=(32, 2))
def layer_norm(x, gamma, beta, out, inverse_std, rows, width, epsilon):
    scale = (x.var(1) + epsilon) ** -0.5
    return (x - x.mean(1, keepdims=True)) * scale[:, None] * gamma + beta, scale


# The row is just long enough to reach the second warp.
@case("warps.cu", signed(1, 136), 136, 0.7, block=64)
def packed_softmax(scores, width, scale):
    return scipy.special.softmax(scale * scores, 1)


@case("warps.cu", (3,), (3,), (70,), (3,), 2.5, 1.5, 70, grid=3, block=64, shared_bytes=256)
def sampled_divergence(location, spread, noise, divergence, shape, rate, samples):
    normal = scipy.stats.norm(location[:, None], spread[:, None])
    z = normal.isf(normal.sf(0) * noise)
    prior = scipy.stats.gamma.logpdf(z, shape, scale=1 / rate)
    return (normal.logpdf(z) - normal.logsf(0) - prior).mean(1)


@case(
    "sequences.cu",
    *(signed(2, 7, 3), (2, 7, 3), signed(3), (2, 7, 3), (2, 3), 7, 3),
    grid=(2, 2),
    block=2,
)
def gated_recurrence(x, gate, rate, out, state, steps, channels):
    decay = np.exp(-np.logaddexp(0, rate) * scipy.special.expit(gate))
    states = []
    for t in range(steps):
        state = decay[:, t] * state + np.sqrt(1 - decay[:, t] ** 2) * x[:, t]
        states.append(state)
    return np.stack(states, 1), state


@case(
    "sequences.cu",
    *(3, (1, 3, 2, 4), (1, 3, 2, 4), signed(1, 3, 2, 4), uniform(-2, 0, 1, 3, 2, 4)),
    *((2, 4), (1, 3, 2, 4)),
    grid=(2, 1),
    block=4,
    template_args=[4],
)
def linear_attention(tokens, receptance, key, value, log_rate, bonus, out):
    state, results = 0, []
    for t in range(tokens):
        fresh = key[:, t, :, :, None] * value[:, t, :, None, :]
        seen = state + bonus[..., None] * fresh
        results.append(np.einsum("bhj,bhji->bhi", receptance[:, t], seen))
        state = state * np.exp(-np.exp(log_rate[:, t]))[..., None] + fresh
    return np.stack(results, 1)


@case(
    "sequences.cu",
    *(signed(2, 7, 2), uniform(-1, 1, 2, 7, 2), (2, 7, 2), (2, 7, 2), (2, 7), 7, 0.8),
    grid=(2, 2),
    block=4,
    template_args=[2, 4],
)
def online_attention(queries, keys, values, out, log_sum, tokens, scale):
    scores = np.where(np.tri(int(tokens)), scale * queries @ keys.swapaxes(1, 2), -np.inf)
    return scipy.special.softmax(scores, 2) @ values, scipy.special.logsumexp(scores, 2)


@case(
    "language.cu",
    *(signed(3, 12), (12,), (3, 12), (3, 12), (3,), 3, 12, 0.01),
    grid=2,
    block=8,
    template_args=[4],
)
def add_rms_norm(x, weight, out, residual, inverse_rms, rows, width, epsilon):
    residual = residual + x
    scale = ((residual**2).mean(1) + epsilon) ** -0.5
    return residual * scale[:, None] * weight, residual, scale


@case(
    "language.cu",
    *(-np.sort(uniform(-0.5, 0.5, 1, 72)), (1, 72), np.zeros(1, int), 72, 1.3, 0.965),
    block=64,
    template_args=[64, 2],
)
def nucleus(logits, probabilities, sizes, width, temperature, top_p):
    mass = scipy.special.softmax(logits / temperature, 1)
    before = np.cumsum(mass, 1) - mass
    is_kept = before < top_p
    assert is_clear_of(before, top_p) and 64 < is_kept.sum() < width
    return mass * is_kept / (mass * is_kept).sum(1, keepdims=True), is_kept.sum(1)


@case(
    "language.cu",
    *(signed(10, 3), (3, 4, 3), [2, 0, 0, 1, 2, 0, 2, 0, 1, 1], (10,), (10, 4), np.ones(3, int)),
    *(10, 3, 4),
    grid=(2, 3),
    block=8,
    shared_bytes=32,
    template_args=["float"],
)
def routed_experts(tokens, weights, choices, gates, out, load, *sizes):
    return np.einsum("t,tok,tk->to", gates, weights[choices], tokens), load + np.bincount(choices)


# The first level is dense, and the second is hashed.
@case(
    "rendering.cu",
    *(uniform(0.05, 0.7, 5, 3, seed=1), signed(2, 17, 2), (5, 2, 2), 5),
    *(vector(-0.1, 0.0, -0.25), vector(2, 1, 1)),
    {"levels": 2, "table_size": 17, "growth": 1.7, "smooth": True},
    grid=(2, 2),
    block=4,
    template_args=[2],
)
def hash_grid(points, table, out, n, origin, resolution, options):
    out, size = np.zeros_like(out), options["table_size"]
    for level in range(options["levels"]):
        cells = as_array(resolution) * options["growth"] ** level
        nodes = np.ceil(cells).astype(int) + 1
        at = (points - as_array(origin)) * cells
        assert is_off_the_grid(at) and (nodes.prod() <= size) == (level == 0)
        cell, fraction = np.divmod(at, 1)
        if options["smooth"]:
            fraction = fraction**2 * (3 - 2 * fraction)
        for corner in itertools.product([0, 1], repeat=3):
            node = cell.astype(int) + corner
            if nodes.prod() <= size:
                slot = np.ravel_multi_index(node.T, nodes, order="F")
            else:
                hashes = node * [73856093, 19349663, 83492791] % 2**32
                slot = np.bitwise_xor.reduce(hashes, 1) % size
            weight = np.where(corner, fraction, 1 - fraction).prod(1)
            out[:, level] += weight[:, None] * table[level, slot]
    return out


def small_splats():
    """Centres and shapes. The last splat is too narrow to be seen from most pixels."""
    shapes = uniform([0.2, -0.1, 0.2, 0.6], [0.6, 0.1, 0.6, 0.9], 9, 4, seed=2)
    shapes[-1, [0, 2]] = 9
    return uniform(0, [3, 4], 9, 2, seed=3), shapes


@case(
    "rendering.cu",
    np.array([[0, 9], [9, 9], [9, 15], [15, 24]]),
    np.r_[8, 0:8, 8, 2:7, 8:-1:-1],
    *(*small_splats(), (9, 3), (4, 3, 3), (4, 3), vector(3, 4), vector(0.2, 0.5, 0.9), 0.2),
    grid=(2, 2),
    block=(2, 2),
    template_args=[2],
)
def splat_tiles(spans, order, centres, shapes, colours, image, coverage, size, background, least):
    image, light = np.zeros_like(image), np.ones_like(coverage)
    visits, faint = np.zeros(light.shape, int), 0
    for y, x in np.ndindex(light.shape):
        for i in order[slice(*spans[y // 2 * 2 + x // 2])]:
            (dx, dy), (xx, xy, yy, opacity) = (x + 0.5, y + 0.5) - centres[i], shapes[i]
            alpha = opacity * np.exp(-(xx * dx * dx + yy * dy * dy) / 2 - xy * dx * dy)
            assert is_clear_of(255 * alpha, 1) and alpha < 0.98
            visits[y, x] += 1
            if alpha < 1 / 255:
                faint += 1
                continue
            image[y, x] += alpha * light[y, x] * colours[i]
            light[y, x] *= 1 - alpha
            assert is_clear_of(light[y, x], least)
            if light[y, x] < least:
                break
    assert faint and 4 < visits[:2, :2].max() <= 8, "the first tile leaves before its third batch"
    return image + light[..., None] * as_array(background), 1 - light


@case(
    "rendering.cu", [0, 37, 37, 44], (44,), uniform(0.05, 0.2, 44), (44,), (3,), 3, grid=2, block=64
)
def ray_weights(starts, density, step, weights, opacity, rays):
    depths = np.split(density * step, starts[1:-1])
    shares = [-np.diff(np.exp(-np.cumsum(np.append(0, x)))) for x in depths]
    return np.concatenate(shares), np.array([x.sum() for x in shares])


@case(
    "rendering.cu",
    *((5, 11), np.cumsum(uniform(0.05, 0.2, 5, 12), 1), (5,), 5, 11),
    grid=2,
    block=(8, 4),
    template_args=[8, 4],
)
def distortion_loss(weights, edges, loss, rays, samples):
    middles = (edges[:, 1:] + edges[:, :-1]) / 2
    apart = np.abs(middles[:, :, None] - middles[:, None, :])
    pairs = np.einsum("ri,rij,rj->r", weights, apart, weights)
    return pairs + (weights**2 * np.diff(edges)).sum(1) / 3


def small_cloud():
    """Points, and three centres: one in a crowd, one near a point of each round, and one alone."""
    points = uniform(0, 1, 36, 3)
    points[[5, 34]] += 3
    return points, np.array([[0.5, 0.4, 0.6], points[[5, 34]].mean(0), [-2, 0, 0]])


@case(
    "vision.cu", *small_cloud(), (3, 3, 3), np.zeros(3, int), 36, 3, 3, 0.55, grid=2, block=(32, 2)
)
def ball_group(points, centres, groups, counts, n, m, limit, radius):
    groups, found = np.zeros_like(groups), []
    for group, centre in zip(groups, centres, strict=True):
        offsets = (points - centre) / radius
        distances = np.linalg.norm(offsets, axis=1)
        assert is_clear_of(distances, 1)
        near = offsets[distances < 1]
        found.append(len(near))
        if len(near):
            group[:] = near[0]
            group[: len(near)] = near[:limit]
    assert found[0] > limit and found[1:] == [2, 0]
    return groups, np.minimum(found, limit)


# Where a key lands in the set depends on the order of threads, so `slots` is not an output.
@case(
    "vision.cu",
    *(uniform(0, 1, 20, 4, seed=4), (6, 4), np.full(6, 20), np.full(6, -1), np.zeros(2, int)),
    *(np.zeros(6, int), np.full(16, -1), 20, 16),
    *(vector(0.1, -0.05, 0.0), vector(0.35, 0.5, 0.55), vector(3, 2, 2)),
    grid=2,
    block=4,
    outputs=("sums", "first_point", "top_voxel", "totals"),
)
def scatter_pillars(points, sums, first, top, totals, occupied, slots, n, capacity, *grid):
    origin, voxel, shape = map(as_array, grid)
    at = (points[:, :3] - origin) / voxel
    (inside,) = np.nonzero(((at >= 0) & (at < shape)).all(1))
    cells = np.floor(at[inside]).astype(int)
    pillars = cells[:, 1] * shape[0] + cells[:, 0]
    used = [len(np.unique(pillars)), len(np.unique(cells, axis=0))]
    assert is_off_the_grid(at) and used[0] < used[1] < len(inside) < n

    sums, first, top = sums.copy(), first.copy(), top.copy()
    features = np.column_stack([at[inside] - cells - 0.5, np.ones(len(inside))])
    np.add.at(sums, pillars, points[inside, 3:] * features)
    np.minimum.at(first, pillars, inside)
    np.maximum.at(top, pillars, cells[:, 2])
    return sums, first, top, totals + used


def small_boxes(seed):
    return uniform([0, 0, 0.5, 0.5, -3], [1, 1, 2, 2, 3], 6, 5, seed=seed)


@case("vision.cu", small_boxes(0), small_boxes(1), (6, 3), 6, grid=2, block=4)
def rotated_box_loss(predicted, wanted, losses, n):
    def half_axes(box):
        c, s = np.cos(box[4]), np.sin(box[4])
        return np.array([[c, -s], [s, c]]) * box[2:4] / 2

    def of_pair(guess, target):
        own, other = (half_axes(x) @ half_axes(x).T / 3 for x in (guess, target))
        mean, apart = (own + other) / 2, guess[:2] - target[:2]
        ratio = np.linalg.det(mean) / np.sqrt(np.linalg.det(own) * np.linalg.det(other))
        corners = [apart + half_axes(guess) @ x for x in itertools.product([-1, 1], repeat=2)]
        turns = (guess[4] - target[4]) / np.pi
        assert is_off_the_grid(turns + 0.5)
        return (
            apart @ np.linalg.solve(mean, apart) / 8 + np.log(ratio) / 2,
            np.mean([np.log1p(x @ np.linalg.solve(other, x)) for x in corners]),
            (np.pi * (turns - np.round(turns))) ** 2,
        )

    return np.array(list(map(of_pair, predicted, wanted)))


@case(
    "vision.cu",
    *((3, 4, 2), (3, 4, 2), uniform(-2, 2, 3, 4, 2, seed=1), (3, 4, 2), 3, 4, 0.4),
    grid=(2, 2),
    block=(3, 2),
    template_args=[2],
)
def interpolate_frames(before, after, flow, out, height, width, time):
    def sampled(frame, travel):
        at = np.indices(frame.shape[:2]) + travel * np.moveaxis(flow, 2, 0)[::-1]
        assert is_off_the_grid(at)
        planes = np.moveaxis(frame, 2, 0)
        return np.dstack(
            [scipy.ndimage.map_coordinates(x, at, order=1, mode="grid-constant") for x in planes]
        )

    return (1 - time) * sampled(before, -time) + time * sampled(after, 1 - time)


@case(
    "extension.cu",
    *(signed(2, 2, 2, 3), (2, 2, 2, 3), (2, 3, 3, 2, 3), 1),
    grid=(2, 1, 2),
    block=(2, 2),
    entry="correlation_forward_kernel",
    template_args=["float"],
)
def correlation(first, second, volume, dilation):
    reach = volume.shape[1] // 2 * dilation
    padded = np.pad(second, [(0, 0), (0, 0), (reach, reach), (reach, reach)])
    shifted = np.lib.stride_tricks.sliding_window_view(padded, first.shape[2:], (2, 3))
    return (first[:, :, None, None] * shifted[:, :, ::dilation, ::dilation]).mean(1)
