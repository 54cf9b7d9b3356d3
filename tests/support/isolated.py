"""Run in a new network namespace: serve a request, and report what the network saw."""

import fcntl
import json
import socket
import struct
import sys
from pathlib import Path

import psutil

from shoal import Cluster

SET_FLAGS, UP = 0x8914, 1


def unroutable():
    """Attempts to reach an address that the namespace has no route to: all but loopback."""
    names, values = Path("/proc/net/snmp").read_text().splitlines()[:2]
    ipv4 = dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"]
    ipv6 = Path("/proc/net/snmp6")
    counts = dict(map(str.split, ipv6.read_text().splitlines())) if ipv6.exists() else {}
    return int(ipv4) + int(counts.get("Ip6OutNoRoutes", 0))


def main():
    with socket.socket() as probe:
        probe.connect_ex(("127.0.0.1", 9))  # loopback is still down, so the counter must notice
        noticed = unroutable()
        fcntl.ioctl(probe, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    with Cluster(sys.argv[1], progress=False) as cluster, cluster.client() as client:
        tokens = client.generate("Hello", max_tokens=4, ignore_eos=True).token_ids
        sockets = psutil.net_connections()
    bound = [each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.laddr]
    report = {
        "tokens": len(tokens),
        "noticed": noticed,
        "unroutable": unroutable() - noticed,
        "listeners": sum(each.status == psutil.CONN_LISTEN for each in sockets),
        "exposed": [address for address in bound if address not in ("127.0.0.1", "::1")],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
