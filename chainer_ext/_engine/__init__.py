"""The engine that runs every loop, and what acts at its safe point. None of it needs Chainer."""
