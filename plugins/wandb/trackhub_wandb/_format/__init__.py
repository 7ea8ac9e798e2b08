"""Reading the tracker's files, for read-back, import and capture alike."""
