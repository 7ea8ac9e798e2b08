"""What is recorded around the training: its console, provenance and environment."""
