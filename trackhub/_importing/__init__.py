"""Runs that were not logged through trackhub, and how they become journals."""
