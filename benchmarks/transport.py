"""What the transport adds to a round: a real FLARE server and sites on loopback, whose sites only echo.

    python benchmarks/transport.py

A round is one message to every site and one of the same size back, through both Unix sockets and mutual TLS.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hushtune.deployment import kits, services, wire
from hushtune.deployment.flare.session import FlareLine
from hushtune.deployment.request_queue import RequestQueue
from hushtune.options.deployment import FederationFile
from hushtune.support import console

TIMEOUT = 300.0


class Echo:
    limit = 2000 * wire.MEGABYTE

    def answer(self, packet):
        return packet

    def oversized(self):
        return b""

    def close(self):
        pass


class Stopwatch:
    def __init__(self, operator, cases):
        self.request_queue, self.operator, self.cases = RequestQueue(), operator, cases

    def answer(self, packet):
        head, body = wire.unpack(packet)
        return self.request_queue.answer_pipe(head, body)

    def work(self, wait):
        sites = self.operator.sites
        self.request_queue.begin(sites)
        with FlareLine(self.operator, sites, TIMEOUT) as line:
            line.ask({"verb": "status"})
            while self.request_queue.wants_link():
                line.relink()
        self.round(sites, 10)
        print("| message | sites | rounds | median round | slowest |\n|---|---|---|---|---|")
        for size, count, rounds in self.cases:
            seconds = [self.round(sites[:count], size) for _ in range(rounds)]
            name = f"{size // wire.MEGABYTE} MB" if size >= wire.MEGABYTE else f"{size // 1000} kB"
            print(f"| {name} | {count} | {rounds} | {statistics.median(seconds):.2f} s | {max(seconds):.2f} s |")
        raise KeyboardInterrupt

    def round(self, sites, size):
        packets = {site: os.urandom(size) for site in sites}
        started = time.perf_counter()
        replies = self.request_queue.exchange(packets, TIMEOUT)
        seconds = time.perf_counter() - started
        if replies != packets:
            sys.exit("A message was lost or changed.")
        return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=3)
    parser.add_argument("--largest-mb", type=int, default=100)
    parser.add_argument("--as-site", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.as_site:
        with services.until_stopped(), console.quiet():
            services.run_site(kits.Kit.read(given.as_site, "site"), Echo, None)
        return

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    names = tuple(f"site-{number}" for number in range(given.sites))
    cases = [(1000, given.sites, 30), (100_000, given.sites, 30), (10 * wire.MEGABYTE, given.sites, 3)]
    cases.append((given.largest_mb * wire.MEGABYTE, 1, 2))
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        kits.provision(FederationFile(server="localhost", port=port, sites=names), root)
        command = [sys.executable, __file__, "--as-site"]
        sites = [subprocess.Popen([*command, root / name], stderr=subprocess.DEVNULL) for name in names]
        try:
            with services.until_stopped():
                operator = kits.Kit.read(root / "operator", "operator")
                services.run_server(kits.Kit.read(root / "server", "server"), lambda: Stopwatch(operator, cases))
        finally:
            for site in sites:
                site.terminate()
            for site in sites:
                site.wait()


if __name__ == "__main__":
    main()
