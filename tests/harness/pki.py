"""Throwaway certificate authorities, made with openssl."""

import itertools
import subprocess
from pathlib import Path

_serial = itertools.count()


class Authority:
    def __init__(self, folder):
        self._folder = Path(folder)
        self.cert, self._key = self._make()

    def _make(self, *options):
        name = f"pki-{next(_serial)}"
        cert, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        files = ["-subj", f"/CN={name}", "-out", cert, "-keyout", key]
        subprocess.run([*command.split(), *files, *options], check=True, capture_output=True)
        return cert, key

    def issue(self, names="IP:127.0.0.1", trusting=None):
        """A sidecar's TLS settings."""
        cert, key = self._make(
            *("-CA", self.cert, "-CAkey", self._key),
            *("-addext", f"subjectAltName={names}"),
            *("-addext", "basicConstraints=critical,CA:FALSE"),
        )
        return {"tls_cert": cert, "tls_key": key, "tls_ca": (trusting or self).cert}
