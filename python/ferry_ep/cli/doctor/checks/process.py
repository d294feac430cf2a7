"""Reports probes that hung or crashed, and checks this process's limits and CPU affinity."""

from __future__ import annotations

from collections.abc import Iterator

from ferry_ep.cli.doctor.advice import process as advice
from ferry_ep.cli.doctor.examination import Facts
from ferry_ep.cli.doctor.findings import Entry, Finding, amount

_SUBJECTS = {
    "host": "reading the limits and interfaces",
    "pci": "reading the PCI bus and /proc/driver/nvidia",
    "cuda": "asking the CUDA driver",
    "rdma": "opening the RDMA device",
    "path": "choosing a path and starting UCX",
}
# Ferry raises the soft limit on open files for its sockets, but not for the descriptors of its
# peers' shared memory.
_FEWEST_FILES = {"soft": 1024, "hard": 4096}
_SMALLEST_SHM = 256 << 20


def check(facts: Facts) -> Iterator[Finding]:
    for kind, hung in ((advice.HUNG, True), (advice.CRASHED, False)):
        if lines := [_describe_failure(one) for one in facts.mishaps if one["hung"] == hung]:
            yield kind.given(*dict.fromkeys(lines))
    if not (host := facts.host):
        return
    files = host["open_files"]
    if any(files[name] is not None and files[name] < n for name, n in _FEWEST_FILES.items()):
        limits = f"{files['soft']}, and may be raised to {files['hard'] or 'any number'}"
        yield advice.DESCRIPTORS.given(f"RLIMIT_NOFILE is {limits}")
    if files["system_most"] and (files["system"] or 0) > 0.9 * files["system_most"]:
        in_use = f"{files['system']} of {files['system_most']}"
        yield advice.SYSTEM_DESCRIPTORS.given(f"/proc/sys/fs/file-nr has {in_use} in use")
    if 0 < (host["shm_bytes"] or 0) < _SMALLEST_SHM:  # A size of 0 is no limit.
        yield advice.SMALL_SHM.given(f"it is mounted with {amount(host['shm_bytes'])}")
    if len(host["nccl_libraries"]) > 1:
        yield advice.TWO_NCCLS.given(*host["nccl_libraries"])
    yield from _affinity(facts)


def _describe_failure(failure: Entry) -> str:
    device = f" {failure['device']}" if failure["subject"] == "rdma" and failure["device"] else ""
    output = f", after printing: {failure['output']}" if failure["output"] else ""
    return f"{_SUBJECTS[failure['subject']]}{device}: the process {failure['words']}{output}"


def _affinity(facts: Facts) -> Iterator[Finding]:
    allowed = f"its CPUs are {facts.host['cpus']}"
    if facts.host["cpus"].isdigit():
        yield advice.ONE_CPU.given(allowed)
    ports = {path.get("rdma_port", "").rpartition(":")[0] for path in facts.paths}
    nics = {device["bus_id"] for device in facts.rdma if device["name"] in ports}
    used = nics | {path["bus_id"] for path in facts.paths}
    devices = [device for device in facts.pci.get("devices", []) if device["bus_id"] in used]
    far = [device for device in devices if not device["near_process"]]
    if far:
        lines = (f"{d['kind'].upper()} {d['bus_id']} is near CPUs {d['local_cpus']}" for d in far)
        yield advice.FAR_CPUS.given(allowed, *lines)
