"""Stands in for the hashing that SGLang compiles once it has a linker. kvferry reads no hash."""

import hashlib
from types import SimpleNamespace

from sglang.srt.mem_cache.cpp_utils import native_hash


def _hash(tokens, length, width, is_bigram, digest, page_size):
    hashes = []
    for first in range(0, length, page_size or length):
        page = list(tokens[first : first + (page_size or length) + is_bigram])
        digest = hashlib.sha256((digest or b"") + repr(page).encode()).digest()
        hashes.append(digest.hex())
    return hashes if page_size else hashes[0]


def install():
    native_hash._load_native_hash_module = lambda: SimpleNamespace(get_hash=_hash)
