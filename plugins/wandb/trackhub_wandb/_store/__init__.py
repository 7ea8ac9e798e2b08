"""Storing a run in the tracker, and reading it back."""
