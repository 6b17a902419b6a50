"""Models that need the host for a part: which nodes go where, and the files for each part."""
