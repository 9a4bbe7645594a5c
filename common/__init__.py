"""What two or more of the other packages need: errors, logging, files, randomness, geometry."""

from common import _compat  # noqa: F401 (old names)
