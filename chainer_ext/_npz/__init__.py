"""Reads and writes npz files, with checksums and with no extra copy of the arrays."""
