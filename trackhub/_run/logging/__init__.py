"""How what the trainer logs gets into the journal."""
