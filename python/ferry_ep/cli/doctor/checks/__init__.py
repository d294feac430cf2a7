"""Turns the probes' facts into findings.

Whether a device or a limit is good enough is decided by the library's probes, so that the doctor
and a real communicator cannot disagree.
"""

from __future__ import annotations

from ferry_ep.cli.doctor.checks import gpu, path, process, rdma
from ferry_ep.cli.doctor.examination import Facts
from ferry_ep.cli.doctor.findings import Finding


def check(facts: Facts) -> list[Finding]:
    return [finding for part in (process, gpu, rdma, path) for finding in part.check(facts)]
