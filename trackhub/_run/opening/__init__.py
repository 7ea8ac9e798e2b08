"""Deciding which run a process starts, and opening it."""
