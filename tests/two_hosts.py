"""Train on two hosts that share only a bucket, and compare that with `FOLDER/run`.

Usage, in a network namespace of its own: python -m tests.two_hosts WEED FOLDER MODEL

The first host and the server are in this namespace, and the second host at the end of a veth. At
each start, each host has an empty disk of its own in the place of FOLDER, with one file.
"""

import os
import subprocess
import sys
from pathlib import Path

from grpojax.cli.main import main
from grpojax.records.folder import RunFolder
from scripts.faults import Relay
from tests import s3

ADDRESSES = "10.77.0.1", "10.77.0.2"
AS_A_HOST = """
hostname "$ADDRESS"  # Collectives on CPUs listen at the host's name.
mount -t tmpfs tmpfs "$PWD"
cp rewards.py "$PWD"
cd "$PWD"
exec "$@"
"""


def connect(other):
    """Give the words that put a command on each host."""
    hosts = [], ["nsenter", "--net", f"--target={other.pid}"]
    pair = "host0", "type", "veth", "peer", "name", "host1", "netns", str(other.pid)
    subprocess.run(["ip", "link", "add", *pair], check=True)
    for n, address in enumerate(ADDRESSES):
        for words in (
            "link set lo up",
            f"addr add {address}/24 dev host{n}",
            f"link set host{n} up",
        ):
            subprocess.run([*hosts[n], "ip", *words.split()], check=True)
    return hosts


def train(hosts, folder, endpoint, port, *words):
    own = dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME"], str(folder))
    own |= {"AWS_ENDPOINT_URL": endpoint, "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": os.getcwd()}
    words += f"cluster.coordinator={ADDRESSES[0]}:{port}", "cluster.processes=2"
    alone = "unshare", "--mount", "--uts", "sh", "-ec", AS_A_HOST, "sh", sys.executable
    pair = [
        subprocess.Popen(
            [*host, *alone, "-m", "grpojax", "train", *words, f"cluster.process_id={n}"],
            cwd=folder,
            env=os.environ | own | {"ADDRESS": ADDRESSES[n]},
        )
        for n, host in enumerate(hosts)
    ]
    assert [one.wait() for one in pair] == [0, 0]


def compare(weed, folder, model):
    holder = ["unshare", "--net", "sh", "-c", "echo && cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        hosts = connect(other)
        (folder / "s3").mkdir()
        with s3.server(weed, folder / "s3") as environment:
            os.environ.update(environment, XDG_CACHE_HOME=str(folder / "cache"))
            bucket = s3.new_bucket(environment)
            endpoint = Relay(environment["AWS_ENDPOINT_URL"], ADDRESSES[0]).url
            for name in ("run/config.yaml", "rows.jsonl"):
                RunFolder(bucket / "job").write(Path(name).name, (folder / name).read_bytes())
            words = bucket / "job/config.yaml", f"run.dir={bucket}/run"
            words += (f"model.name={s3.upload(model, bucket / 'model')}",)
            words += (f"data.train={bucket}/job/rows.jsonl",)
            train(hosts, folder, endpoint, 7001, *words, "run.stop_after=2")
            train(hosts, folder, endpoint, 7002, *words)
            assert RunFolder(bucket).names("run/logs") == [
                f"run/logs/trainer_{n}.log" for n in (0, 1)
            ]
            return main(["verify", bucket / "run"]) or main(
                ["compare", bucket / "run", f"{folder}/run"]
            )


if __name__ == "__main__":
    sys.exit(compare(sys.argv[1], *map(Path, sys.argv[2:])))
