"""What every training script needs and none should repeat."""

from common import _compat  # noqa: F401 (old names)
