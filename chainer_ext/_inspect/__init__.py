"""The work behind ``chainer-ext ls``, ``verify``, ``diff`` and ``export``. None unpickles."""
