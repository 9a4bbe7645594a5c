"""The few things that several packages need."""

from common import _compat  # noqa: F401 (old names)
