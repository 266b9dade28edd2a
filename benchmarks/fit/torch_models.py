"""The models of models.py, as they are written for PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks.fit.models import ITEMS, WORDS, Problem


def curve(scale: float) -> nn.Module:
    width = int(48 * scale)
    return nn.Sequential(
        nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    )


def table(scale: float) -> nn.Module:
    model, inputs = nn.Sequential(), 40
    for width in (int(n * scale) for n in (192, 96, 48)):
        model.extend([nn.Linear(inputs, width), nn.ReLU(), nn.BatchNorm1d(width), nn.Dropout(0.2)])
        inputs = width
    return model.append(nn.Linear(inputs, 5))


class Recommender(nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        width, hidden = int(40 * scale), int(64 * scale)
        self.users, self.items = nn.Embedding(ITEMS, width), nn.Embedding(ITEMS, width)
        self.head = nn.Sequential(nn.Linear(2 * width, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, pair: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([self.users(pair[:, 0]), self.items(pair[:, 1])], 1))


class Lstm(nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        width = int(48 * scale)
        self.cell, self.head = nn.LSTM(8, width, batch_first=True), nn.Linear(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.cell(x)[1][0][0])


class Text(nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        width = int(60 * scale)
        self.words, self.head = nn.Embedding(WORDS, width), nn.Linear(2 * width, 2)
        self.cell = nn.GRU(width, width, batch_first=True, bidirectional=True)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat(tuple(self.cell(self.words(words))[1]), 1))


class ChannelsFirst(nn.Module):
    """In name only: in memory they stay last, which is the faster layout on a CPU."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.movedim(-1, 1)


def _channels_last(model: Any) -> nn.Module:
    return model.to(memory_format=torch.channels_last)


def convolutional(scale: float) -> nn.Module:
    model, inputs = nn.Sequential(ChannelsFirst()), 1
    for width in (int(n * scale) for n in (24, 48)):
        model.extend([nn.Conv2d(inputs, width, 3), nn.ReLU(), nn.MaxPool2d(2)])
        inputs = width
    model.extend([nn.Flatten(), nn.Linear(25 * inputs, 10)])
    return _channels_last(model)


class MobileBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        wide = 4 * width
        super().__init__(
            *(nn.Conv2d(width, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.SiLU()),
            nn.Conv2d(wide, wide, 3, padding=1, groups=wide, bias=False),
            *(nn.BatchNorm2d(wide), nn.SiLU()),
            *(nn.Conv2d(wide, width, 1, bias=False), nn.BatchNorm2d(width)),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def mobile(scale: float) -> nn.Module:
    width = int(16 * scale)
    stem = nn.Conv2d(3, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.SiLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    model = nn.Sequential(ChannelsFirst(), *stem, MobileBlock(width), MobileBlock(width), *head)
    return _channels_last(model)


class Transformer(nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        width = int(48 * scale)
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True)
        self.head = nn.Linear(width, 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.block(tokens).mean(1))


def dilated(scale: float) -> nn.Module:
    model, inputs, width = nn.Sequential(ChannelsFirst()), 8, int(40 * scale)
    for rate in 1, 2, 4:
        causal = nn.ConstantPad1d((2 * rate, 0), 0)
        model.extend([causal, nn.Conv1d(inputs, width, 3, dilation=rate), nn.ReLU()])
        inputs = width
    return model.extend([nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 1)])


MODELS: dict[str, Callable[[float], nn.Module]] = {
    "curve": curve,
    "table": table,
    "recommender": Recommender,
    "lstm": Lstm,
    "text": Text,
    "convolutional": convolutional,
    "mobile": mobile,
    "transformer": Transformer,
    "dilated": dilated,
}


def epoch_of(model: Any, problem: Problem) -> Callable[[], None]:
    """With the fused optimizer and no DataLoader, which is the fastest eager way."""
    x, y = torch.from_numpy(problem.x), torch.from_numpy(problem.y)
    loss, y = (nn.MSELoss(), y) if problem.loss == "mse" else (nn.CrossEntropyLoss(), y.long())
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def epoch() -> None:
        for rows in torch.randperm(len(x)).split(problem.batch):
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimizer.step()

    return epoch
