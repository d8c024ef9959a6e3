"""What a snapshot holds of Chainer's objects: one ``Stateful`` part in each file."""
