"""Readers, writers and built-in generators of data."""

from common import _compat  # noqa: F401 (old names)
