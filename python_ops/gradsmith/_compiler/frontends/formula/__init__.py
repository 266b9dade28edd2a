"""Turns a Python function into one kernel."""
