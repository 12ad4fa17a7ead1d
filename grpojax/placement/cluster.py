"""Finding the run's other hosts, and connecting to them."""

import ipaddress
import os
import socket
from typing import NamedTuple

import jax
from jax._src.clusters.k8s_cluster import K8sCluster
from jax._src.clusters.slurm_cluster import SlurmCluster

from grpojax.config.sections import ClusterConfig
from grpojax.errors import Refusal
from grpojax.placement import roll_call
from grpojax.runtime.hosts import ALONE, Hosts, without_gzip

_ANY_HOST_OF_OURS = "spiffe://grpojax/"
"""Peers are known by this name in the certificate, which is made before any host's name is."""


class Cluster(NamedTuple):
    """This process's place, and the `host:port` of process 0."""

    hosts: Hosts = ALONE
    coordinator: str = ""


def find(config: ClusterConfig) -> Cluster:
    """Take that from the config, or else from what JAX finds under Slurm or in an indexed Job.

    JAX's classes are asked by name, since its own search also asks a cloud's metadata server.
    """
    if config.processes:
        return Cluster(Hosts(config.process_id or 0, config.processes), config.coordinator or "")
    port = os.environ.get("JAX_COORDINATOR_PORT")
    if (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))) > 1:
        hosts = Hosts(SlurmCluster.get_process_id(), tasks)
        return Cluster(hosts, SlurmCluster.get_coordinator_address(None, port))
    if not {"KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX"} <= os.environ.keys():
        return Cluster()
    try:
        if not K8sCluster.is_env_present():
            raise RuntimeError("Install the `k8s` extra.")
        if (pods := K8sCluster.get_process_count()) == 1:
            return Cluster()
        hosts = Hosts(K8sCluster.get_process_id(), pods)
        return Cluster(hosts, K8sCluster.get_coordinator_address(None, port))
    except Exception as error:  # The client raises its own, urllib3's and the socket's.
        raise Refusal(
            f"This is a pod of an indexed Job, but its other pods cannot be found: {error}\n"
            "If each pod is a run of its own, set cluster.processes=1."
        ) from None


def join(config: ClusterConfig) -> Hosts:
    """Connect to the other hosts, if there are any. That starts no device."""
    hosts, coordinator = find(config)
    if hosts.count == 1 or jax.distributed.is_initialized():
        return hosts
    secured = {}
    if file := config.certificate:
        if jax.__version_info__ < (0, 11, 2):
            raise Refusal("cluster.certificate needs JAX 0.11.2 or later, and so Python 3.12.")
        secured = dict.fromkeys(["mtls_cert_file", "mtls_key_file", "mtls_ca_file"], file)
        secured["mtls_peer_uri_prefix"] = _ANY_HOST_OF_OURS
    address = coordinator if hosts.index else bind_address(coordinator)
    roll_call.take_part(hosts, address, config.connect_seconds, config.certificate)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    with without_gzip():
        jax.distributed.initialize(
            coordinator,
            hosts.count,
            hosts.index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
            heartbeat_timeout_seconds=config.heartbeat_seconds,
            **secured,  # type: ignore[arg-type]
        )
    return hosts


def bind_address(coordinator: str) -> str:
    """Give where the coordinator listens: only at its own address, if others can reach it there.

    It takes every interface for an address behind NAT, and for a host's name that its own
    /etc/hosts maps to 127.0.1.1.
    """
    if given := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return given
    host, port = roll_call.parts(coordinator)
    try:
        family, *_, place = socket.getaddrinfo(host, 0)[0]
        with socket.socket(family) as trial:
            trial.bind(place)
    except OSError:
        return f"[::]:{port}"
    is_alias = ipaddress.ip_address(place[0]).is_loopback and host not in ("localhost", place[0])
    return f"[::]:{port}" if is_alias else coordinator
