"""Prints the released names that no longer work: `python released_names.py NAMES_JSON [PREFIX]`.

The file maps `module:name` to its parameters, each as [name, kind, has a default], or to null.
"""

import importlib
import inspect
import json
import sys
from functools import reduce
from pathlib import Path


def resolve(key):
    module, name = key.split(":")
    return reduce(getattr, name.split("."), importlib.import_module(module))


def calls(parameters):
    """Ways of calling a released function: by position, by keyword, and with its defaults."""
    positional = [name for name, kind, _ in parameters if kind.startswith("POSITIONAL")]
    only_positional = [name for name, kind, _ in parameters if kind == "POSITIONAL_ONLY"]
    only_keywords = {name: 0 for name, kind, _ in parameters if kind == "KEYWORD_ONLY"}
    keywords = {name: optional for name, kind, optional in parameters if "KEYWORD" in kind}
    keywords = {n: x for n, x in keywords.items() if [n, "VAR_KEYWORD", x] not in parameters}
    required = {name: 0 for name, optional in keywords.items() if not optional}
    return [(positional, only_keywords), (only_positional, keywords), (only_positional, required)]


def fault(key, parameters):
    try:
        thing = resolve(key)
        if inspect.ismodule(thing):
            return "a module of the same name hides it"
        for args, kwargs in calls(parameters) if parameters is not None else []:
            inspect.signature(thing).bind(*args, **kwargs)
    except (ImportError, AttributeError, TypeError) as error:
        return str(error)
    return None


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    names = json.loads(Path(sys.argv[1]).read_text())
    prefix = "".join(sys.argv[2:])
    for _ in range(2):  # the second time, every submodule that could hide a name has been imported
        faults = [
            f"{key}: {why}" for key, old in names.items() if (why := fault(prefix + key, old))
        ]
    print(*faults, f"{len(names) - len(faults)} of {len(names)} work", sep="\n")
    sys.exit(bool(faults))
