"""The ranks of a training, and how their arrays reach one file and come back from it."""
