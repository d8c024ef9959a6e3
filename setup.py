"""Builds chainer-ext, with the ``.pth`` file that sets up its import hook at the wheel's root."""

import base64
import hashlib
import re
import zipfile
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel

ROOT = Path(__file__).parent
PTH = ROOT / "chainer_ext" / "_compat" / "chainer_ext.pth"
README = ROOT / "README.rst"


class BuildWithPth(build_py):
    """Puts the ``.pth`` file beside the package, where Python reads it at start-up."""

    def run(self):
        """Builds the package, then adds the file."""
        super().run()
        if not self.editable_mode:
            self.copy_file(str(PTH), str(Path(self.build_lib, PTH.name)))


class EditableWithPth(editable_wheel):
    """Does the same for ``pip install -e``, whose wheel takes nothing from the build folder."""

    def run(self):
        """Builds the wheel, then writes it again with the file and its line in RECORD."""
        super().run()
        (path,) = Path(self.dist_dir).glob("chainer_ext-*editable*.whl")
        data = PTH.read_bytes()
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        with zipfile.ZipFile(path) as wheel:
            members = [(info, wheel.read(info)) for info in wheel.infolist()]
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.write(PTH, PTH.name)
            for info, content in members:
                if info.filename.endswith(".dist-info/RECORD"):
                    content += f"{PTH.name},sha256={digest},{len(data)}\n".encode()
                wheel.writestr(info, content)


setup(
    name="chainer-ext",
    version=re.search(
        r'^__version__ = "(.+)"$', (ROOT / "chainer_ext" / "__init__.py").read_text("utf-8"), re.M
    )[1],
    description="Chainer Trainer extensions for runs that are stopped, steered and resumed exactly",
    long_description=README.read_text("utf-8") if README.exists() else "",
    long_description_content_type="text/x-rst",
    python_requires=">=3.8",
    packages=find_packages(include=["chainer_ext", "chainer_ext.*"]),
    package_data={
        "chainer_ext": ["py.typed"],
        "chainer_ext._compat": [PTH.name],
        "chainer_ext.demo": ["*.csv.gz", "*.txt"],
    },
    install_requires=[
        "cloudpickle>=2",
        "isal>=1.7",
        "numpy>=1.20",
        "packaging",
        "psutil>=5.7",
        "pyjson5>=1.6",
        "shtab>=1.7",
        "six",
        "tqdm",
        "xxhash>=2",
    ],
    extras_require={
        # From Python 3.9 on, Chainer builds only under a constraint that no metadata can give, and
        # naming it would fail the whole install. There, `chainer-ext setup` does the rest.
        "chainer": [
            "chainer==7.8.1; python_version < '3.9'",
            "filelock",
            "protobuf",
            "typing_extensions",
        ],
        "mpi": ["mpi4py"],
        "mpich": ["mpi4py>=4.1", "mpich"],
        # CuPy needs fastrlock, whose next release does not build on Python 3.8.
        # ChainerMN's default communicator needs NCCL, which none of CuPy's own extras brings.
        "cuda": [
            "cupy-cuda12x",
            "fastrlock<0.8.4; python_version < '3.9'",
            "nvidia-nccl-cu12>=2.18.1,<3; python_version >= '3.9'",  # CuPy 12 would not find it.
        ],
        "plot": ["matplotlib"],
        "remote": ["fsspec", "s3fs"],
        "test": [
            "fsspec",
            "hypothesis",
            "joblib",
            "matplotlib",
            "pandas",
            "pytest>=8",
            "pytest-timeout",
            "pytest-xdist>=3.2",
        ],
    },
    entry_points={"console_scripts": ["chainer-ext = chainer_ext.cli:main"]},
    cmdclass={"build_py": BuildWithPth, "editable_wheel": EditableWithPth},
    classifiers=[
        "Intended Audience :: Science/Research",
        "Operating System :: POSIX :: Linux",
        *(f"Programming Language :: Python :: 3.{minor}" for minor in range(8, 15)),
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
