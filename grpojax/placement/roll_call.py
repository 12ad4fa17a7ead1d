"""Waiting until all hosts are up, and naming any that is not. JAX would abort without a word of it.

Process 0 listens at the coordinator's port, before JAX does. Each other process sends its number in
a line. When all have, or time is up, each gets a line back with the numbers that are missing.
"""

import asyncio
import ssl
from contextlib import closing, suppress

from grpojax.errors import Refusal, RunFailure
from grpojax.runtime.awaiting import begun
from grpojax.runtime.hosts import WAITING, Hosts
from grpojax.runtime.phases import phase

_RETRY_SECONDS = 0.2


def parts(address: str) -> tuple[str, int]:
    """Split `host:port`."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def take_part(hosts: Hosts, address: str, seconds: int, certificate: str | None) -> None:
    """Return once all are there. With a certificate, only those that have the same one count."""
    tls = _context(certificate, is_server=hosts.index == 0) if certificate else None
    part = _answer if hosts.index else _call
    with phase(WAITING):
        missing = begun(part(hosts, address, seconds, tls), "roll call").result()
    if missing:
        raise RunFailure(
            f"{'Processes' if len(missing) > 1 else 'Process'} {', '.join(map(str, missing))} of "
            f"{hosts.count} (counted from 0) did not connect within {seconds} s, at {address}. See "
            "whether that host started, reaches the port and has the same cluster.certificate, or "
            "raise cluster.connect_seconds."
        )


async def _call(hosts: Hosts, address: str, seconds: int, tls: ssl.SSLContext | None) -> list[int]:
    missing, all_there = set(range(1, hosts.count)), asyncio.Event()
    present: list[asyncio.StreamWriter] = []

    async def hear(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        present.append(writer)
        with suppress(ValueError, OSError):
            missing.discard(int(await reader.readline()))
        if not missing:
            all_there.set()

    host, port = parts(address)
    try:
        server = await asyncio.start_server(hear, None if host == "::" else host, port, ssl=tls)
    except OSError as error:
        raise RunFailure(f"The coordinator cannot listen at {address}: {error}") from None
    with closing(server), suppress(TimeoutError):
        await asyncio.wait_for(all_there.wait(), seconds)
    for writer in present:
        writer.write(f"{' '.join(map(str, sorted(missing)))}\n".encode())
        writer.close()
    return sorted(missing)


async def _answer(
    hosts: Hosts, address: str, seconds: int, tls: ssl.SSLContext | None
) -> list[int]:
    """Process 0 may come up late, and once it has, it answers within its own time."""
    now = asyncio.get_running_loop().time
    end = now() + seconds
    while now() < end:
        with suppress(OSError, ValueError, EOFError):
            opening = asyncio.open_connection(*parts(address), ssl=tls)
            reader, writer = await asyncio.wait_for(opening, end - now())
            with closing(writer):
                writer.write(b"%d\n" % hosts.index)
                line = await asyncio.wait_for(reader.readuntil(), 2 * seconds)
                return list(map(int, line.split()))
        await asyncio.sleep(_RETRY_SECONDS)
    return [0]


def _context(certificate: str, is_server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    try:
        context.load_cert_chain(certificate)
        context.load_verify_locations(certificate)
    except OSError as error:
        raise Refusal(
            f"cluster.certificate: {certificate} is no PEM file with a key and its certificate: "
            f"{error}"
        ) from None
    return context
