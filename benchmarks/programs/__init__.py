"""Whole programs, written as the libraries' tutorials write them.

Each takes a decorator, which goes just where the tutorial has `@tf.function`, and gives a job. The
first run of a job gives a few numbers that depend on the seeds alone.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]
Job: TypeAlias = Callable[[], Any]
