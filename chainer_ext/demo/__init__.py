"""The job behind ``chainer-ext demo``, and its data. ``train.py`` is there to be copied."""

from __future__ import annotations

from pathlib import Path

import numpy as np

__all__ = ["load_digits"]


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    """Returns the UCI handwritten digits, by E. Alpaydin and C. Kaynak (CC BY 4.0).

    Returns:
        The 1,797 images, as rows of 64 ``float32`` pixels from 0 to 1, and their ``int32`` labels.
    """
    rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.int32)
    return rows[:, :-1].astype(np.float32) / 16, rows[:, -1]
