"""What SPADE, its discriminator and the U-Net require of a dict of layers."""

from collections.abc import Mapping
from typing import Any

from common.errors import UserError
from common.land import LandEncoding
from models.layers import Input


def layer_inputs(encoding: LandEncoding, layers: Any, *names: str) -> list[Input]:
    """Describe the layers `names`, which the model concatenates, for `check_inputs`."""
    if not isinstance(layers, Mapping):
        raise UserError(
            f"layers must be a dict with {' and '.join(names)}, but is a {type(layers).__name__}. "
            "Its values are tensors, which torch.from_numpy makes from arrays."
        )
    inputs = []
    for name in names:
        label, value = f"layers[{name!r}]", layers.get(name)
        if name == "labels":
            inputs.append(Input(label, value, ("batch", "height", "width"), "indices"))
            continue
        shape = ("batch", encoding.channels(name), "height", "width")
        if encoding.by_layer[name].kind in ("clipped", "amplitude"):
            inputs.append(Input(label, value, shape, "images"))
        else:  # heights have no fixed range, and concatenation turns whole numbers into floats
            inputs.append(Input(label, value, shape, "numbers" if len(names) > 1 else "floats"))
    return inputs
