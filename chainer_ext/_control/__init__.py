"""When to act: signals, the safe point, and agreement between ranks."""
