"""A trained model applied to your own files; one module a task."""
