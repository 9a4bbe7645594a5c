"""Scores, baselines and pictures; one module a task."""

from common import _compat  # noqa: F401 (old names)
