"""The build backend: maturin, except for editable installs.

A wheel holds the binary, the client and the connectors. An editable install is for working on the
Python, beside a binary that cargo builds, so it goes through setuptools and compiles nothing.
"""

import os

from maturin import (
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_wheel,
)
from setuptools.build_meta import (
    build_editable,
    get_requires_for_build_editable,
    prepare_metadata_for_build_editable,
)

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]
