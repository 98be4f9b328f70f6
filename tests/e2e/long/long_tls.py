"""`forkyard dev --tls`, and nodes that outlive the certificates that they were given."""

import os
import re
import subprocess
import sys
import time
from unittest.mock import patch

from paths import JAVASCRIPT, SUPPORT
from region import Region, wait_for
from sandboxes import create, fork, shell

EXPIRY = "forkyard_certificate_expiry_timestamp_seconds"
VALID_SECONDS, DAY_SECONDS = 30, 86_400
CERTIFICATE = re.compile("-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----\n", re.S)
OPENSSL_CONFIG = """
[ca]
default_ca = region
[region]
database = index
new_certs_dir = .
rand_serial = yes
unique_subject = no
default_md = sha384
copy_extensions = copy
policy = anything
[anything]
commonName = supplied
"""


def test_dev_serves_the_api_and_previews_over_tls_to_whoever_has_its_env(binary, scratch):
    options = ["--tls", "--workers=1", "--accelerator=tcg"]
    with patch.dict(os.environ), Region(binary, scratch / "region", options) as region:
        os.environ["METRICS"] = region.nodes["gateway-1"]["metrics"]
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        subprocess.run([sys.executable, SUPPORT / "tls_client.py"], check=True)
        subprocess.run(["node", JAVASCRIPT / "tls.js"], check=True)


def shorten(certs, node, end, folder):
    """Certifies a node's key until `end`. `forkyard certs` gives no less than a day."""

    def openssl(*words):
        done = subprocess.run(["openssl", *words], cwd=folder, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def date(seconds):
        return time.strftime("%y%m%d%H%M%SZ", time.gmtime(seconds))

    file, ca = certs / f"{node}.pem", certs / "ca.key"
    (folder / "config").write_text(OPENSSL_CONFIG)
    (folder / "index").touch()
    names = f"subjectAltName=DNS:node.forkyard.invalid,URI:forkyard:{node.split('-')[0]}:{node}"
    asked = ["-key", file, "-subj", f"/CN={node}", "-addext", names]
    openssl("req", "-new", "-config", "/dev/null", *asked, "-out", "request")
    dates = ["-startdate", date(end - VALID_SECONDS - DAY_SECONDS), "-enddate", date(end)]
    signer = ["-config", "config", "-keyfile", ca, "-cert", ca]
    short = openssl("ca", "-batch", "-notext", *signer, *dates, "-in", "request")
    file.write_text(CERTIFICATE.sub(short, file.read_text()))


def test_nodes_and_pagers_go_on_after_the_certificates_in_their_files_expire(binary, scratch):
    with Region(binary, scratch / "region", ["--accelerator=tcg"]) as region:
        parent, certs = create(), region.folder / "certs"
        shell(parent, "echo kept >note")
        end = int(time.time()) + VALID_SECONDS
        for node in region.nodes:
            shorten(certs, node, end, scratch)
        given = {file: file.read_bytes() for file in certs.iterdir()}

        wait_for("the files to expire", lambda: time.time() > end + 2)
        for node in region.nodes:
            assert end < region.metric(node, EXPIRY, '"node"') < end + 3 * VALID_SECONDS
            assert (region.folder / node / f"{node}.renewed.pem").exists()
        # The child's pager borrows from the other worker, on a connection of its own.
        assert shell(fork(parent, "other-host"), "cat note") == "kept"
        assert {file: file.read_bytes() for file in certs.iterdir()} == given
