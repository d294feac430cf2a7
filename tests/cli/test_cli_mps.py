"""The life of the private MPS daemon, against a stand-in for its control program."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import pytest
from ferry_ep.cli import mps

CONTROL = """#!/bin/sh
up="$CUDA_MPS_PIPE_DIRECTORY/up"
if [ "$1" = -d ]; then
    [ -z "$BROKEN" ] && touch "$up" && echo "start on GPU $CUDA_VISIBLE_DEVICES" >> "$EVENTS"
else
    read -r line
    [ -e "$up" ] && echo "$line" >> "$EVENTS"
fi
"""


@pytest.fixture
def events(tmp_path: Path, monkeypatch: Any) -> Path:
    (tmp_path / mps.CONTROL).write_text(CONTROL)
    (tmp_path / mps.CONTROL).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("EVENTS", str(tmp_path / "events"))
    return tmp_path / "events"


def test_a_private_daemon_is_quit_even_on_ctrl_c(events: Path) -> None:
    with pytest.raises(KeyboardInterrupt), mps.service(start=True) as service:  # noqa: PT012
        pipes = Path(service.environment["CUDA_MPS_PIPE_DIRECTORY"])
        assert service.kind == "private"
        assert (pipes / "up").exists()
        assert "CUDA_VISIBLE_DEVICES" not in service.environment
        raise KeyboardInterrupt
    assert events.read_text().splitlines() == ["start on GPU 3", "quit"]
    assert not pipes.parent.exists()


def test_a_running_daemon_is_used_and_left_alone(events: Path) -> None:
    (events.parent / "up").touch()
    with mps.service(start=True) as service:
        assert service == mps.Service("existing", dict(os.environ))
    assert events.read_text() == "get_server_list\n"


@pytest.mark.parametrize(("start", "broken"), [(True, "yes"), (False, "")])
def test_no_daemon(events: Path, monkeypatch: Any, start: bool, broken: str) -> None:
    monkeypatch.setenv("BROKEN", broken)
    with mps.service(start) as service:
        assert service == mps.absent()
    assert not events.exists()
