"""Importing this registers the gradient of every op, and of every gradient op."""

from gradsmith.gradients import _adjoints, _companions

_adjoints.register()
_companions.register()
