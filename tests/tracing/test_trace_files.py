"""``ferry-ep report`` on the stored trace of format version 1: whole, cut, damaged and hostile."""

import html.parser
import json
import re
import shutil

import pytest
from ferry_ep.cli import app
from ferry_ep.cli.errors import InputError
from ferry_ep.cli.trace.timeline import clock_offsets
from support import tracing
from support.tracing import STORED, only_group, report, run
from typer.testing import CliRunner

HOSTILE = "<script>x</script>|[bold]*a*`b` @all #1 http://x.y\x1b[2J\u202e\n# h"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "trace")


def file_of(folder, rank):
    return next(folder.glob(f"*-rank{rank}.trace"))


def describe_anew(path, **changes):
    first, description, rest = path.read_bytes().split(b"\n", 2)
    changed = json.dumps(json.loads(description) | changes).encode()
    path.write_bytes(b"\n".join([first, changed, rest]))


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_stored_trace_opens():
    found = report(STORED)
    assert (found["ranks"], found["operations"]) == (4, 24)
    assert found["partial"] == found["notes"] == found["errors"] == []
    ids = [tracing.global_batch(step)[1] for step in range(12)]
    rows = {str(expert): sum((one == expert).sum() for one in ids) / 12 for expert in range(12)}
    assert found["expert_rows"] == pytest.approx(rows)


def test_the_page_and_the_timeline(folder):
    assert "No finding." in run("report", folder)
    page = Page(folder / "report.html")
    assert page.tags.count("svg") == 2
    assert not page.attributes & {"src", "href"}
    assert len(re.findall(r"rank \d waited [^f]* for rank \d", page.text)) == 16
    assert len(re.findall(r"expert \d+, on rank \d", page.text)) == 12

    events = json.loads((folder / "timeline.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len({event["tid"] for event in slices}) == 4
    combines = [event for event in slices if event["args"]["operation"] == 24]
    assert [event["name"] for event in combines] == ["combine"] * 4
    assert max(one["ts"] for one in combines) < min(one["ts"] + one["dur"] for one in combines)


def test_a_wrong_clock_is_corrected(folder):
    right = clock_offsets(only_group(folder))
    describe_anew(file_of(folder, 2), started_ns=right[2] + 7 * 10**9)
    assert clock_offsets(only_group(folder))[2] == pytest.approx(right[2], abs=10**6)


def test_a_missing_rank_is_told_in_every_format(folder, tmp_path):
    file_of(folder, 2).unlink()
    words = "The trace of rank 2 is missing."
    assert (report(folder)["partial"], report(folder)["findings"]) == ([words], [])
    assert f"Partial report: {words}" in run("report", folder, "--out", tmp_path)
    assert f"Partial report{words}" in Page(tmp_path / "report.html").text
    assert f"**Partial report:** {words}" in run("report", folder, "--markdown")
    assert not (folder / "report.html").exists()


def test_a_file_may_be_cut_anywhere(folder):
    path = file_of(folder, 1)
    whole, counts = path.read_bytes(), []
    start = whole.index(b"}\n") + 2
    for length in [0, 5, 14, start - 1, *range(start, len(whole), 7), len(whole) - 1]:
        path.write_bytes(whole[:length])
        group = only_group(folder)
        if length < start:
            assert group.missing == [1]
            assert "is truncated in its header" in run("report", folder, "--markdown")
        else:
            assert group.ranks[1].flaws == {"truncated"}
            counts.append(len(group.ranks[1].operations))
    assert (counts == sorted(counts), set(counts)) == (True, set(range(25)))
    path.write_bytes(whole[: len(whole) // 2])
    assert "Partial report: The trace of rank 1 is truncated" in run("report", folder)
    assert report(folder)["findings"] == []


@pytest.mark.parametrize("suffix", [" (1).trace", "_old.trace"])
def test_an_earlier_copy_beside_a_file_is_passed_over(folder, suffix):
    path = file_of(folder, 1)
    path.with_name(path.stem + suffix).write_bytes(path.read_bytes()[:1500])
    assert report(folder) == report(STORED)


@pytest.mark.parametrize("name", ["report.html", "timeline.json"])
def test_a_report_replaces_only_its_own_files(folder, name):
    for _ in range(2):
        run("report", folder)
    (folder / name).write_text("the user's")
    with pytest.raises(InputError, match=f"{name} is not from ferry-ep report"):
        run("report", folder)
    assert (folder / name).read_text() == "the user's"


def test_a_damaged_byte_is_noticed(folder):
    path = file_of(folder, 3)
    whole = path.read_bytes()
    for at in range(whole.index(b"}\n") + 2, len(whole), 97):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :])
        (note,) = report(folder)["partial"]
        assert re.match("The trace of rank 3 is (damaged|truncated)", note)


@pytest.mark.parametrize("change", [{"rank": 9}, {"nodes": "x"}, {"block_bytes": 0}, {"host": 1}])
def test_a_bad_description_loses_only_that_rank(folder, change):
    describe_anew(file_of(folder, 0), **change)
    assert "has a damaged header" in run("report", folder, "--markdown")
    assert report(folder)["partial"] == ["The trace of rank 0 is missing."]


def test_text_from_a_trace_stays_text(folder):
    link = {"rank": 1, "transport": HOSTILE, "rdma": False}
    describe_anew(file_of(folder, 0), host=HOSTILE, fallback=HOSTILE, transport="", links=[link])
    (folder / "<img src=x>\x1b.trace").write_text("something else")

    shown = run("report", folder)
    assert not set(shown) & set("\x1b\u202e")
    assert "[bold]*a*" in "".join(shown.split())
    page = Page(folder / "report.html")
    assert not {"script", "img"} & set(page.tags)
    assert page.text.count("<script>x</script>") == 3

    markdown = run("report", folder, "--markdown")
    unescaped = re.sub(r"\\.", "", markdown)
    assert not re.search(r"[<`\[\x1b]|\*a|@all|://|^# h", unescaped, re.MULTILINE)
    assert "#1" not in markdown
    (row,) = (line for line in unescaped.splitlines() if "fallback to TCP" in line)
    assert row.count("|") == 5


def test_a_terminal_that_has_only_ascii(folder):
    result = CliRunner(charset="ascii").invoke(app, ["report", str(folder)], catch_exceptions=False)
    assert "586 \\xb5s" in result.stdout


def test_bad_input_is_named(folder, tmp_path):
    def refused(words, *line):
        with pytest.raises(InputError, match=words):
            run("report", *line)

    refused("No such file or directory", tmp_path / "absent")
    refused("holds no trace .* FERRY_TRACE=", tmp_path)
    refused("has no group xyz. Its groups are [0-9a-f]{16}", folder, "--group", "xyz")
    refused("--out", folder, "--out", file_of(folder, 0))
    refused("Give one of them", folder, "--json", "--markdown")
    for path in folder.glob("*.trace"):
        path.write_bytes(path.read_bytes().replace(b"ferry-trace 1", b"ferry-trace 2"))
    refused("format version 2, and this Ferry reads version 1", folder)
