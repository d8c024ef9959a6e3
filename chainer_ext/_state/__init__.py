"""What a snapshot holds of a running program, and how that is put back. It needs no Chainer."""
