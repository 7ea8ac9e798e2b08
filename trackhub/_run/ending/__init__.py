"""Stopping a run, and giving it its status."""
