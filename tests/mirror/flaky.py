"""A file system that stands in for a server. ``flaky://me:pw@host/a/b`` is the folder ``/a/b``."""

import fsspec
from fsspec.implementations.local import LocalFileSystem


class Flaky(LocalFileSystem):
    """Calls ``before_write`` with each file that it is about to write."""

    protocol = "flaky"
    before_write = staticmethod(lambda path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("@host")[2])

    def _open(self, path, mode="rb", **options):
        if "w" in mode:
            self.before_write(path)
        return super()._open(path, mode, **options)


fsspec.register_implementation("flaky", Flaky, clobber=True)
