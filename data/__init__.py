"""Readers, writers and built-in generators of data."""
