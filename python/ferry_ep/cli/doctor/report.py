"""Assembles the doctor's report, which ``--json`` prints and ``display`` draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import ferry_ep
from ferry_ep.cli.doctor import checks
from ferry_ep.cli.doctor.advice.gpu import NO_BACK_END
from ferry_ep.cli.doctor.checks import group
from ferry_ep.cli.doctor.examination import Facts
from ferry_ep.cli.doctor.findings import SEVERITIES, Entry, Finding, all_printable
from ferry_ep.cli.doctor.requirements import Requirement, RequirementError
from ferry_ep.cli.errors import CommandError
from ferry_ep.cli.numbering import named

FORMAT, VERSION = "ferry-ep-doctor", 1


def of_machine(
    facts: Facts, root: Path, required: Sequence[Requirement], lost: Finding | None = None
) -> Entry:
    """The report of one process. ``lost`` says why a launcher's rank could not reach the others."""
    findings = checks.check(facts)
    verdicts = [_verdict(str(wanted), *wanted.why_unmet(facts, findings)) for wanted in required]
    if lost:
        findings.append(lost)
        verdicts.append(_verdict("pairs", "the ranks cannot meet", [lost.code]))
    return _report([facts], findings, None, verdicts, root)


def of_job(everyone: Sequence[Facts], pairs: list[Entry], required: Sequence[Requirement]) -> Entry:
    own = [checks.check(facts) for facts in everyone]
    merged: dict[str, Finding] = {}
    for rank, findings in enumerate(own):
        for finding in findings:
            merged.setdefault(repr(finding), replace(finding, ranks=[])).ranks.append(rank)
    shared = list(group.check(everyone, pairs))

    verdicts = []
    for wanted in required:
        lacks = [wanted.why_unmet(*both) for both in zip(everyone, own, strict=True)]
        ranks: dict[str, list[int]] = {}
        for rank, (reason, _) in enumerate(lacks):
            ranks.setdefault(reason, []).append(rank)
        reasons = [f"on {named('rank', some)}, {why}" for why, some in ranks.items() if why]
        codes = [code for _, theirs in lacks for code in theirs]
        if wanted.name != "gpu" and any(finding.code == "pair-tcp" for finding in shared):
            reasons.append("some pairs use TCP")
            codes.append("pair-tcp")
        has_gpus = all(facts.paths[0]["gpu"] is not None for facts in everyone)
        if wanted.name != "rdma" and has_gpus and any(pair["device"] == "cpu" for pair in pairs):
            reasons.append("torch cannot use a GPU on every rank, so the pairs ran on the CPU")
        verdicts.append(_verdict(str(wanted), "; ".join(reasons), codes))
    # The error repeats the evidence, since the launcher's own output will scroll the report away.
    broken = [finding for finding in shared if finding.severity == "error"]
    reason = f"some cannot exchange rows, as {broken[0].evidence[0]}" if broken else ""
    verdicts.append(_verdict("pairs", reason, [finding.code for finding in broken]))
    return _report(everyone, [*merged.values(), *shared], pairs, verdicts, Path("/"))


def _verdict(name: str, reason: str, codes: list[str]) -> Entry:
    return {"name": name, "met": not reason, "reason": reason, "findings": sorted(set(codes))}


def _report(
    everyone: Sequence[Facts],
    findings: list[Finding],
    pairs: list[Entry] | None,
    verdicts: list[Entry],
    root: Path,
) -> Entry:
    findings = sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
    report = {
        "format": FORMAT,
        "version": VERSION,
        "ferry_ep": ferry_ep.__version__,
        "sysroot": None if root == Path("/") else str(root),
        "findings": [asdict(finding) for finding in findings],
        "requirements": verdicts,
        "pairs": pairs,
        "machines": [asdict(facts) for facts in everyone],
    }
    # All text from the machine leaves through this report, so it is escaped here.
    cleaned: Entry = all_printable(report)
    return cleaned


def failure(report: Entry) -> CommandError | None:
    """What the command ends with, if a requirement is not met."""
    unmet = [verdict for verdict in report["requirements"] if not verdict["met"]]
    if not unmet:
        return None
    message = "; ".join(
        f"required {verdict['name']}: {verdict['reason']}"
        + (f" ({', '.join(verdict['findings'])})" if verdict["findings"] else "")
        for verdict in unmet
    )
    # Exit code 3 blames the machine, which is wrong if only this build's lack of CUDA is at fault.
    only_the_build = all(verdict["findings"] == [NO_BACK_END.code] for verdict in unmet)
    return CommandError(message) if only_the_build else RequirementError(message)
