"""The way of a value from the trainer into the journal."""
