"""Storing a run in trackio's folder."""
