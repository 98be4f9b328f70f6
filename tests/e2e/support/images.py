"""OCI images made from files, and a real registry on loopback to serve them."""

import gzip
import hashlib
import io
import json
import os
import re
import socket
import subprocess
import tarfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from region import wait_for

USER = "builder"
PASSWORD = "open sesame"
BCRYPTED = "$2y$04$U/Nk08Nz0jOfbeWH1EX9uuPA58arDoZOC7Beox6M04bMopGCQlhHO"
OCI = "application/vnd.oci.image"
BUSYBOX = Path("/bin/busybox")


def entry(name, contents=b"", kind=tarfile.REGTYPE, mode=0o644, **fields):
    info = tarfile.TarInfo(name)
    info.size = len(contents)
    info.type = kind
    info.mode = mode
    for field, value in fields.items():
        setattr(info, field, value)
    return info, contents


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, kind=kind, linkname=target)


def tar(*entries):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for info, contents in entries:
            archive.addfile(info, io.BytesIO(contents))
    return buffer.getvalue()


def busybox_layer():
    """A layer like Alpine's: no bash, no init, and a profile that overwrites PATH."""
    listed = subprocess.run([BUSYBOX, "--list"], check=True, capture_output=True, text=True)
    applets = set(listed.stdout.split()) - {"busybox"}
    return tar(
        entry("bin/busybox", BUSYBOX.read_bytes(), mode=0o755),
        *(link(f"bin/{name}", "/bin/busybox") for name in sorted(applets)),
        entry("etc/passwd", b"root:x:0:0:root:/root:/bin/sh\n"),
        entry("etc/profile", b'PATH=/bin\nfor it in /etc/profile.d/*.sh; do . "$it"; done\n'),
    )


def digest(blob):
    return "sha256:" + hashlib.sha256(blob).hexdigest()


class Image:
    def __init__(self, *layers, architecture="amd64", **config):
        rootfs = {"type": "layers", "diff_ids": list(map(digest, layers))}
        described = {"os": "linux", "architecture": architecture, "rootfs": rootfs}
        self.config = json.dumps(described | {"config": config}).encode()
        self.layers = [gzip.compress(layer, 1, mtime=0) for layer in layers]
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": descriptor("config.v1+json", self.config),
            "layers": [descriptor("layer.v1.tar+gzip", layer) for layer in self.layers],
        }
        self.manifest = json.dumps(manifest).encode()

    def oci_archive(self):
        index = {"schemaVersion": 2, "manifests": [descriptor("manifest.v1+json", self.manifest)]}
        blobs = [self.manifest, self.config, *self.layers]
        files = [entry("blobs/" + digest(it).replace(":", "/"), it) for it in blobs]
        return tar(entry("index.json", json.dumps(index).encode()), *files)

    def docker_archive(self):
        layers = {f"{n}/layer.tar": gzip.decompress(it) for n, it in enumerate(self.layers)}
        manifest = json.dumps([{"Config": "config.json", "Layers": list(layers)}]).encode()
        files = layers | {"config.json": self.config, "manifest.json": manifest}
        return tar(*(entry(*file) for file in files.items()))


def descriptor(kind, blob):
    return {"mediaType": f"{OCI}.{kind}", "digest": digest(blob), "size": len(blob)}


class Registry:
    def __init__(self, folder, address):
        self.folder = folder
        self.address = address
        options = {"auth": (USER, PASSWORD), "trust_env": False, "timeout": 120}
        self.http = httpx.Client(base_url=f"http://{address}", **options)

    def answers(self):
        with suppress(httpx.TransportError):
            return self.http.get("/v2/").is_success

    def push(self, name, image):
        """Pushes an image, and returns the name to pull it by."""
        for blob in [image.config, *image.layers]:
            begun = self.http.post(f"/v2/{name}/blobs/uploads/").raise_for_status()
            url = f"{begun.headers['location']}&digest={digest(blob)}"
            self.http.put(url, content=blob).raise_for_status()
        kind = {"Content-Type": f"{OCI}.manifest.v1+json"}
        path = f"/v2/{name}/manifests/latest"
        self.http.put(path, content=image.manifest, headers=kind).raise_for_status()
        return f"{self.address}/{name}"

    def pulls(self, name):
        """Counts an image's pulls as Docker Hub does: one for each GET of a manifest."""
        requests = (self.folder / "requests").read_text()
        return len(re.findall(rf'"GET \S*/v2/{name}/manifests/', requests))

    def file_of(self, blob):
        [file] = self.folder.glob(f"**/blobs/sha256/*/{digest(blob).partition(':')[2]}/data")
        return file


@contextmanager
def running_registry(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    (folder / "logins").write_text(f"{USER}:{BCRYPTED}\n")
    config = {
        "version": 0.1,
        "log": {"level": "error", "accesslog": {"disabled": False}},
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "http": {"addr": address},
        "auth": {"htpasswd": {"realm": "test", "path": str(folder / "logins")}},
    }
    (folder / "config.yml").write_text(json.dumps(config))
    program = ["setpriv", "--pdeathsig=KILL", os.environ["FORKYARD_TEST_REGISTRY"]]
    with (
        (folder / "requests").open("w") as requests,
        subprocess.Popen([*program, "serve", folder / "config.yml"], stdout=requests) as server,
    ):
        try:
            registry = Registry(folder, address)
            wait_for("the registry", registry.answers)
            yield registry
        finally:
            server.kill()
