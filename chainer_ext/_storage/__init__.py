"""Bytes on disk: the npz archive, atomic commits, background writes and the catalog."""
