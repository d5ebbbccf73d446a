"""Self-signed certificates for 127.0.0.1, or for a name."""

import shutil
import subprocess

import pytest


def make_certificate(folder, name, holds="IP:127.0.0.1"):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1".split()  # noqa: SIM905
    command += ["-subj", f"/CN={name}", "-addext", f"subjectAltName={holds}", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def tls_flags(cert, key, authority):
    return f"--tls-cert={cert}", f"--tls-key={key}", f"--tls-ca={authority}"
