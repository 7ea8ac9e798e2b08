"""The rich values that `run.log()` takes."""
