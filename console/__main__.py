"""Runs the command."""

from console.main import run

run()
