"""Keeps the commands file and the journal in step while others edit the file."""
