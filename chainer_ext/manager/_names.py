"""The names of the Manager's files in ``trainer.out``."""

NEWEST = "trainer_snapshot.npz"
PREVIOUS = "trainer_snapshot.previous.npz"
INTERIM_RESULT = "interim_result.pickle"
