"""The models of models.py, as they are written for PyTorch."""

from collections.abc import Callable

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


MODELS: dict[str, Callable[[float], nn.Module]] = {
    "curve": curve,
    "table": table,
    "recommender": Recommender,
    "lstm": Lstm,
    "text": Text,
}


def epoch_of(model: nn.Module, problem: Problem) -> Callable[[], None]:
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
