"""The engine that runs every loop, and what it works with. Nothing here imports Chainer."""
