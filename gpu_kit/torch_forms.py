"""The kit's work in PyTorch, with its fused ops wherever it has them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _squared_distances(x: Tensor, y: Tensor) -> Tensor:
    return (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1)


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    """Of each item of a batch."""
    batch = torch.arange(len(table), device=table.device)
    return table[batch.view(-1, *[1] * (indices.ndim - 1)), indices]


def field(x: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return (torch.exp(-_squared_distances(x, y)) * w).sum(1)


def chamfer(x: Tensor, y: Tensor) -> Tensor:
    """The search stays out of the gradient."""
    d2 = _squared_distances(x.detach(), y.detach())
    forth, back = x - _rows(y, d2.argmin(2)), y - _rows(x, d2.argmin(1))
    return forth.square().sum(2).mean(1) + back.square().sum(2).mean(1)


def resample(images: Tensor, points: Tensor) -> Tensor:
    _, height, width, _ = images.shape
    x, y = points.unbind(-1)
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    sampled = functional.grid_sample(images.permute(0, 3, 1, 2), grid, align_corners=False)
    return sampled.permute(0, 2, 3, 1)


def energy(x: Tensor, neighbours: Tensor, box: Tensor, epsilon: Tensor, sigma: Tensor) -> Tensor:
    listed = neighbours >= 0
    picked = x.index_select(0, neighbours.clamp(min=0).flatten()).view(*neighbours.shape, 3)
    offset = picked - x[:, None]
    offset = offset - box * torch.round(offset / box)
    inverse6 = (sigma * sigma / torch.where(listed, offset.square().sum(-1), 1)) ** 3
    return 2 * epsilon * torch.where(listed, inverse6 * (inverse6 - 1), 0).sum()


def residuals(
    cameras: Tensor,
    points: Tensor,
    weights: Tensor,
    features: Tensor,
    camera_of: Tensor,
    point_of: Tensor,
) -> Tensor:
    own = cameras.index_select(0, camera_of)
    r, centre, focal, principal, k1, k2 = own.split([3, 3, 1, 2, 1, 1], 1)
    v = points.index_select(0, point_of) - centre
    angle2 = r.square().sum(1, keepdim=True)
    angle = torch.where(angle2 > 0, angle2, 1).sqrt()
    axis, cosine = r / angle, angle.cos()
    along = (axis * v).sum(1, keepdim=True) * (1 - cosine)
    turned = v * cosine + torch.linalg.cross(axis, v) * angle.sin() + axis * along
    plane, depth = torch.where(angle2 > 0, turned, v + torch.linalg.cross(r, v)).split([2, 1], 1)
    u = plane / depth
    s = u.square().sum(1, keepdim=True)
    return weights[:, None] * (focal * u * (1 + s * (k1 + s * k2)) + principal - features)


def chain(x: Tensor, y: Tensor) -> Tensor:
    return torch.sqrt((x.tanh() - torch.sigmoid(x * y + 1)).square() + y.exp()) * x


def sinkhorn_step(x: Tensor, y: Tensor, g: Tensor, blur: Tensor) -> tuple[Tensor, Tensor]:
    """Both potentials are computed, though only the first is differentiated."""
    cost = _squared_distances(x, y) / 2
    f = blur * (math.log(len(y)) - torch.logsumexp((g - cost) / blur, 1))
    with torch.no_grad():
        g = blur * (math.log(len(x)) - torch.logsumexp((f[:, None] - cost) / blur, 0))
    return f, g


def three_interpolate(points: Tensor, known: Tensor, features: Tensor) -> Tensor:
    nearest = _squared_distances(points.detach(), known.detach()).topk(3, largest=False).indices
    weights = 1 / ((_rows(known, nearest) - points[:, :, None]).norm(dim=-1) + 1e-8)
    weights = weights / weights.sum(-1, keepdim=True)
    return (weights[..., None] * _rows(features, nearest)).sum(2)


def spline(x: Tensor, control: Tensor) -> Tensor:
    """Every basis function at every input, which makes it one large product."""
    count = control.shape[1]
    position = (x.clamp(-1, 1)[..., None] + 1) * ((count - 3) / 2)
    distance = (position + 1 - torch.arange(count, dtype=x.dtype, device=x.device)).abs()
    basis = ((2 - distance).relu() ** 3 - 4 * (1 - distance).relu() ** 3) / 6
    return basis.flatten(1) @ control.flatten(0, 1)


def bias_act(x: Tensor, bias: Tensor, gain: Tensor, clamp: Tensor) -> Tensor:
    return torch.clamp(gain * functional.silu(x + bias), -clamp, clamp)


def dense(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return torch.addmm(b, x, w).tanh()


def mlp(x: Tensor, *parts: Tensor) -> Tensor:
    for w, b in zip(parts[:-2:2], parts[1:-2:2], strict=True):
        x = dense(x, w, b)
    return torch.addmm(parts[-1], x, parts[-2])


def gelu(x: Tensor) -> Tensor:
    return functional.gelu(x)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def find(name: str) -> Callable[..., Any] | None:
    """One of the above, or PyTorch's own function of that name."""
    return globals().get(name) or getattr(torch, name, None)
