import json
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file


class Case:
    """What an original computed: see parity/README.md."""

    def __init__(self, name):
        path = Path(__file__).parents[1] / "parity" / f"{name}.json"
        self.manifest = json.loads(path.read_text())
        self.tensors = load_file(path.with_suffix(".safetensors"))
        self.config, self.scalars = self.manifest["config"], self.manifest["scalars"]
        self.tolerance = self.manifest["tolerance"]

    def state_dict(self):
        """The weights, under the original's names."""
        state = {}
        for key, (shape, center, spread) in self.manifest["weights"].items():
            # RandomState, because only its stream is frozen across NumPy releases.
            draws = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
            made = torch.from_numpy(np.asarray(center + spread * draws, np.float32))
            state[key] = self.tensors.get(f"weights/{key}", made)
        return state

    def checkpoint(self, folder, prefix=""):
        path = folder / "00001.pth"
        torch.save({prefix + key: value for key, value in self.state_dict().items()}, path)
        return path

    def check(self, name, ours):
        expected = self.tensors[f"output/{name}"]
        atol = (
            self.tolerance.get("outputs_atol") or self.tolerance["tensors"] * expected.abs().max()
        )
        torch.testing.assert_close(ours, expected, atol=float(atol), rtol=0)
