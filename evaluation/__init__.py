"""Scores, baselines and pictures; one module a task."""
