"""Turns the bytes of a commands file into commands."""
