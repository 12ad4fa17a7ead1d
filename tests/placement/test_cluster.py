"""Hosts finding each other: by the config, under Slurm, and in a JobSet."""

import errno
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from grpojax.config.loading import RECIPES, load, parse_overrides
from grpojax.config.sections import ClusterConfig
from grpojax.errors import Refusal, RunFailure
from grpojax.placement import cluster, roll_call
from grpojax.runtime.hosts import Hosts
from tests.conftest import ROOT, unavailable
from tests.tiny import finish

pytestmark = pytest.mark.slow
ACCOUNT, ROLE, BINDING, JOB_SET = YAML(typ="safe").load_all(ROOT / "scripts/jobset.yaml")
JOINING = """
import json, sys
from grpojax.config.sections import ClusterConfig
from grpojax.placement import cluster

config = ClusterConfig(**json.loads(sys.argv[1]))
hosts = cluster.join(config)
hosts.meet()
print("all:", hosts.gather(lambda: hosts.index), flush=True)
sys.stdin.read()
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def certificate(file):
    """Make one by the command in the Slurm script."""
    script = (ROOT / "scripts/slurm.sbatch").read_text()
    command = re.search(r"^openssl(.*\\\n)*.*", script, re.MULTILINE)[0]
    subprocess.run(["bash", "-c", command], env=os.environ | {"key": str(file)}, check=True)
    return str(file)


def joining(keys, python=(sys.executable,), **variables):
    return subprocess.Popen(
        [*python, "-c", JOINING, json.dumps(keys)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "JAX_NUM_CPU_DEVICES": "1"} | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish_together(pair):
    """JAX has each wait for the other at its end."""
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(finish, pair))


def roll(certificates, count, seconds):
    """Give each process's failure. `certificates` has those that start."""

    def take_part(index):
        try:
            roll_call.take_part(Hosts(index, count), address, seconds, certificates[index])
        except RunFailure as failure:
            return str(failure)

    address = free_address()
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(take_part, certificates))


def test_every_host_names_those_that_never_connect():
    assert roll(dict.fromkeys([2, 1, 0]), 3, 60) == [None] * 3
    for failure in roll(dict.fromkeys([0, 2]), 4, 5):
        assert "Processes 1, 3 of 4 (counted from 0) did not connect within 5 s" in failure
    assert "Process 0 of 2" in roll({1: None}, 2, 1)[0]


def test_only_hosts_with_the_certificate_are_counted(tmp_path):
    ours, other = certificate(tmp_path / "ours.pem"), certificate(tmp_path / "other.pem")
    failures = roll({0: ours, 1: ours, 2: other, 3: None}, 4, 5)
    assert all("Processes 2, 3 of 4" in failure for failure in failures[:2])
    assert all(failures)
    with pytest.raises(Refusal, match="is no PEM file with a key"):
        roll({0: __file__}, 2, 1)


def test_with_a_certificate_the_coordinator_admits_nobody_else(tmp_path):
    if not (python := ROOT / ".venv-wheel/bin/python").exists():
        unavailable("the newest JAX is missing: run `make .venv-wheel`")
    address = free_address()
    keys = {"coordinator": address, "processes": 2, "certificate": certificate(tmp_path / "a.pem")}
    pair = [joining(keys | {"process_id": n}, [python], XLA_FLAGS="") for n in (0, 1)]
    try:
        assert any("all: [0, 1]" in line for line in pair[0].stdout)
        for file, is_admitted in (keys["certificate"], True), (certificate(tmp_path / "b"), False):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            context.set_alpn_protocols(["h2"])
            context.load_cert_chain(file)
            try:
                with context.wrap_socket(socket.create_connection(roll_call.parts(address))) as end:
                    greeting = end.recv(64)
            except OSError:
                greeting = b""
            assert bool(greeting) == is_admitted
    finally:
        for process in pair:
            process.kill()
            process.communicate()


def test_slurms_first_node_coordinates(monkeypatch):
    found = {"STEP_NUM_TASKS": "3", "PROCID": "2", "STEP_NODELIST": "gpu[07-09]", "JOB_ID": "1"}
    for name, value in found.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert cluster.find(ClusterConfig()) == (Hosts(2, 3), "gpu07:61441")
    assert cluster.find(ClusterConfig(processes=1)).hosts == Hosts()


@contextmanager
def api_server(folder, allowed):
    """Answer as Kubernetes would about the example's pods, if its role `allowed` that."""
    [replicated] = JOB_SET["spec"]["replicatedJobs"]
    name = JOB_SET["metadata"]["name"]
    job_name = f"{name}-{replicated['name']}-0"
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job_name, "uid": "1"}
    pod = {"labels": {"job-name": job_name}, "ownerReferences": [owner | {"controller": True}]}
    job = {"name": job_name, "labels": {"jobset.sigs.k8s.io/jobset-name": name}}
    answers = {
        "/api/v1/namespaces/ours/pods": (("list", "pods"), {"items": [{"metadata": pod}]}),
        f"/apis/batch/v1/namespaces/ours/jobs/{job_name}": (
            ("get", "jobs"),
            {"metadata": job, "spec": replicated["template"]["spec"]},
        ),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            needed, answer = answers[self.path.partition("?")[0]]
            body = json.dumps(answer).encode()
            self.send_response(200 if needed in allowed else 403)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=api -keyout key -out ca.crt"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), *names], cwd=folder, check=True, capture_output=True)
    (folder / "token").write_text("made up")
    (folder / "namespace").write_text("ours")
    known = f"localhost pod {socket.gethostname()} {job_name}-0.{name}"
    (folder / "hosts").write_text(f"127.0.0.1 {known}\n")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "ca.crt", folder / "key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def pod(folder, port, index, coordinator):
    """Start a process that sees a pod's variables, its service account and its names."""
    if not shutil.which("bwrap"):
        unavailable("bubblewrap is missing")
    account = Path("/var/run/secrets/kubernetes.io/serviceaccount").resolve()
    mounts = "--tmpfs", "/run", "--bind", folder, account, "--bind", folder / "hosts", "/etc/hosts"
    return joining(
        {},
        ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", *mounts, sys.executable],
        KUBERNETES_SERVICE_HOST="127.0.0.1",
        KUBERNETES_SERVICE_PORT=str(port),
        JOB_COMPLETION_INDEX=str(index),
        HOSTNAME="pod",
        JAX_COORDINATOR_PORT=coordinator.partition(":")[2],
        JAX_COORDINATOR_BIND_ADDRESS=coordinator,
    )


def test_the_examples_pods_find_each_other_with_no_setting(tmp_path):
    rights = [(v, r) for rule in ROLE["rules"] for v in rule["verbs"] for r in rule["resources"]]
    with api_server(tmp_path, rights) as port:
        address = free_address()
        outputs = finish_together([pod(tmp_path, port, index, address) for index in (0, 1)])
        assert all("all: [0, 1]" in output for output in outputs)
        rights.clear()
        output = finish(pod(tmp_path, port, 0, address), status=1)
        assert "its other pods cannot be found: Kubernetes API Error: 403" in output


def test_the_examples_command_is_valid_and_has_the_role():
    spec = JOB_SET["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    command, recipe, *words = spec["containers"][0]["args"]
    config = load(RECIPES / f"{recipe}.yaml", parse_overrides(words))
    assert (command, config.cluster.certificate) == ("train", "/certificate/hosts.pem")
    assert spec["serviceAccountName"] == ACCOUNT["metadata"]["name"]
    assert BINDING["subjects"][0]["name"] == ACCOUNT["metadata"]["name"]
    assert BINDING["roleRef"]["name"] == ROLE["metadata"]["name"]


@pytest.mark.parametrize(
    ("host", "resolved", "is_narrow"),
    [
        ("localhost", "127.0.0.1", True),
        ("127.0.0.1", "127.0.0.1", True),
        ("private", "10.0.0.5", True),
        ("debian", "127.0.1.1", False),
        ("behind-nat", "203.0.113.7", False),
    ],
)
def test_the_coordinator_listens_where_the_other_hosts_reach_it(
    monkeypatch, host, resolved, is_narrow
):
    def bind(_, place):
        if not place[0].startswith(("127.", "10.")):
            raise OSError(errno.EADDRNOTAVAIL, "not this host's")

    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *_: [(socket.AF_INET, 1, 6, "", (resolved, 0))]
    )
    monkeypatch.setattr(socket.socket, "bind", bind)
    assert cluster.bind_address(f"{host}:7700") == (f"{host}:7700" if is_narrow else "[::]:7700")
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "10.0.0.6:7700")
    assert cluster.bind_address(f"{host}:7700") == "10.0.0.6:7700"
