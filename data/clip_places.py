"""What `--data` and `--val-data` name, for the tasks that read video."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from data.clip_files import Part, find_in_files
from data.digits import Digits
from data.footage import Footage


@dataclass
class Places:
    """Looks at each place on first use, so that scoring a model needs no training data."""

    data: str | tuple[Part, Part]
    """A file, a folder or `hf:NAME`; or the two parts of built-in data."""
    val_data: str | None
    side: int
    """The frame size that is wanted, where the data comes in several."""
    time_axis: int | None = None
    columns: Sequence[str] = ()

    @cached_property
    def training(self) -> Footage | Digits:
        """The training split, or all of the data if it has no split."""
        return self._parts[0]()

    @property
    def is_split(self) -> bool:
        """Whether there is held-out data. If not, it has to come out of `training`."""
        return self.val_data is not None or self._parts[1] is not None

    def held_out(self) -> Footage | Digits:
        """`val_data`, else the data's own held-out split."""
        everything, held_out = self._find(self.val_data) if self.val_data else self._parts
        return (held_out or everything)()

    @cached_property
    def _parts(self) -> tuple[Part, Part | None]:
        return self._find(self.data) if isinstance(self.data, str) else self.data

    def _find(self, spec: str) -> tuple[Part, Part | None]:
        if spec.startswith("hf:"):
            from data.clip_hub import find_in_hub  # `datasets` takes a second to import

            return find_in_hub(spec, self.columns)
        return find_in_files(Path(spec).expanduser(), self.side, self.time_axis)
