"""Folders of snapshots: their records, which one is newest, and which ones to keep."""
