"""Scores, baselines and image panels; one module a task."""

from common import _compat  # noqa: F401 (old names)
