"""Ways to spoil a snapshot file, each given its path and a random generator."""

import io
import json
import zipfile

import numpy

RECORD = "_chainer_ext/record.npy"
WEIGHTS = "updater/model:main/predictor/l1/W.npy"


def cut_short(path, random):
    data = path.read_bytes()
    path.write_bytes(data[: random.randrange(1, len(data))])


def empty(path, random):
    path.write_bytes(b"")


def flip_bit(path, random):
    data = bytearray(path.read_bytes())
    data[random.randrange(len(data))] ^= 1 << random.randrange(8)
    path.write_bytes(data)


def flip_weight(path, random):
    with zipfile.ZipFile(path) as file:
        member = file.read(WEIGHTS)
    data = bytearray(path.read_bytes())
    data[data.index(member) + len(member) - random.randint(1, 64)] ^= 1
    path.write_bytes(data)


def huge_header(path, random):
    """Claim 4 PiB under a valid CRC. To ask for that much memory would be a MemoryError."""
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (1 << 25, 1 << 25)}
    numpy.lib.format.write_array_header_1_0(header, claim)
    _rewrite(path, random.choice([WEIGHTS, RECORD]), lambda data: header.getvalue() + data[128:])


def newer_format(path, random):
    def advance(data):
        record = {**json.loads(numpy.load(io.BytesIO(data)).tobytes()), "format": 2}
        member = io.BytesIO()
        numpy.save(member, numpy.frombuffer(json.dumps(record).encode(), numpy.uint8))
        return member.getvalue()

    _rewrite(path, RECORD, advance)


def model_file(path, random):
    numpy.savez(path, **{"l1/W": numpy.zeros((12, 6), "f"), "l1/b": numpy.zeros(12, "f")})


def _rewrite(path, name, change):
    with zipfile.ZipFile(path) as file:
        members = {key: file.read(key) for key in file.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w") as file:
        for key, data in members.items():
            file.writestr(key, data)
