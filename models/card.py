"""A model folder's `README.md`, which the Hugging Face Hub shows as its model card."""

import inspect
import json
from pathlib import Path
from typing import Any

from common.files import write_text
from common.randomness import keyed_seed

CARD = "README.md"

# JSON keeps a string on one line, so no name in the config can close the block that holds it.
_TEXT = """\
---
library_name: visionloops
tags:
- visionloops
- {task}
---

# {model}

{summary}

`MODEL` below is this folder, or its name on the Hub.

```python
from {package}.models import {model}

model = {model}.from_pretrained("MODEL")
```

`visionloops predict MODEL --help` lists the ways to apply it to your own files.

## Configuration

```json
{config}
```

## Training

A model folder does not record its data or its scores. Before you share it, add them here from the
run's `config.yaml` and `metrics.jsonl`, with the licence that the data allows.

"""
_MARK = "<!-- {:x}: saving the model again keeps this card, once it has been edited. -->\n"


def write_card(folder: Path, kind: type, stored: dict[str, Any]) -> None:
    """From the content of `config.json`. A card that someone else wrote or changed stays."""
    path = folder / CARD
    if path.exists():
        text, start, rest = path.read_text("utf-8", "replace").rpartition("<!--")
        if start + rest != _MARK.format(keyed_seed(text)):
            return
    text = _TEXT.format(
        package="visionloops",  # spelt out above, it would be taken for an import of ours
        task=stored["task"],
        model=stored["model"],
        summary=(inspect.getdoc(inspect.getmodule(kind)) or "").partition("\n")[0],
        config=json.dumps(stored["config"], indent=2),
    )
    write_text(path, text + _MARK.format(keyed_seed(text)))
