"""One thin module per training library. Each imports its library, so import only the one you use."""
