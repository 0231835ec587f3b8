"""Several hosts on one machine, as network namespaces. This needs root and iproute2."""

import os
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from timing import ROOT

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}


def name_of(host: int) -> str:
    return f"plainfit{os.getpid()}-{host}"


def ip(words: str) -> str:
    return subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True).stdout


def kill(host: int) -> None:
    for pid in ip(f"netns pids {name_of(host)}").split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def make_network(cleanup: ExitStack, hosts: tuple[int, ...]) -> None:
    """Host n has the address 10.77.0.n. The switch is a namespace too, so nothing leads out."""
    for host in (0, *hosts):
        ip(f"netns add {name_of(host)}")
        cleanup.callback(ip, f"netns delete {name_of(host)}")
        cleanup.callback(kill, host)
    ip(f"-n {name_of(0)} link add switch up type bridge")
    for host in hosts:
        ip(f"-n {name_of(0)} link add port{host} up master switch type veth peer eth0 netns {name_of(host)}")
        for words in (f"address add 10.77.0.{host}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {name_of(host)} {words}")


def start_on(host: int, command: list[str], work: Path, **variables: str) -> subprocess.Popen:
    log = (work / f"{host}.log").open("a")
    whole = ["ip", "netns", "exec", name_of(host), *command]
    return subprocess.Popen(whole, cwd=work, env=os.environ | ENVIRONMENT | variables, stdout=log, stderr=log)
