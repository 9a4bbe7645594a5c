"""The `visionloops` command. In a clone, it is `python -m console`."""
