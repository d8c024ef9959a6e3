"""File system operations: atomic replacement, the folder lock and Linux-only calls."""
