"""The few things that several packages need."""
