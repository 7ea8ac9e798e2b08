"""Utilities that know nothing of runs: errors, messages, files, locks and secrets."""
