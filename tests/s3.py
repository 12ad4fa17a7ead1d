"""A real S3 server, SeaweedFS, on loopback and with made-up keys."""

import json
import socket
import subprocess
import time
import urllib.request
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from grpojax.records.folder import RunFolder
from grpojax.runtime.buckets import Url

KEY, SECRET = "MADEUPKEY0123456789A", "made/up+secret0123456789abcdefghijKLMNOP"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def server(weed, folder):
    """Give the environment in which a client finds it."""
    names = [
        f"-{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    with ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        ports = {name: one.getsockname()[1] for name, one in zip(names, free, strict=True)}
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "users.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    words = [
        *("server", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
        *("-volume.max=1000", "-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0"),
        *("-s3", "-s3.config=users.json", "-s3.port.iceberg=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"{name}={port}" for name, port in ports.items()),
    ]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['-s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with (folder / "weed.log").open("w") as log:
        own = {"HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true"}
        process = subprocess.Popen([weed, *words], cwd=folder, env=own, stdout=log, stderr=log)
    try:
        while not _is_up(environment):
            assert process.poll() is None, (folder / "weed.log").read_text()[-3000:]
            time.sleep(0.2)
        yield environment
    finally:
        process.kill()
        process.wait()


def new_bucket(environment):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    name = f"b{uuid.uuid4().hex[:12]}"
    signed = AWSRequest("PUT", f"{environment['AWS_ENDPOINT_URL']}/{name}")
    S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(signed)
    _DIRECT.open(
        urllib.request.Request(signed.url, None, dict(signed.headers), method="PUT")
    ).close()
    return Url(f"s3://{name}")


def upload(folder, url):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            RunFolder(url).write(path.relative_to(folder).as_posix(), path.read_bytes())
    return url


def _is_up(environment):
    with suppress(OSError):
        return bool(new_bucket(environment))
    return False
