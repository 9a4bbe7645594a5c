"""A trained model applied to your own files; one module a task."""

from common import _compat  # noqa: F401 (old names)
