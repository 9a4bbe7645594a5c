"""Datasets, with a package for each kind of data, and the pieces that those share."""

from common import _compat  # noqa: F401 (old names)
