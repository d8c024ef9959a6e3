"""Copies a run's snapshots and commands to an fsspec URL, and gets them back."""
