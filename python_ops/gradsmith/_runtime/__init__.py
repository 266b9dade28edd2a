"""Turns generated source into code that a device can load, and keeps that on disk."""
