"""What the person on call sees and types: a status that fits a screen, and verbs for many names."""

import json
import socket
from dataclasses import replace

import pytest

from epaup import Client
from epaup.errors import InputError, TokenError
from epaup.status import NameStatus, ReceiverInfo
from epaup_rx import Receiver
from epaup_tx import Admin, Publisher
from epaup_tx.cli.status import summarise
from tests.fleet import Fleet, eventually
from tests.synthetic import Training

LIVE = ReceiverInfo("1", "edge-1", True, "live", 1, 1, True, 1, "", "", "", 0, 1.0)


def fleet_of(said):
    """2,000 names on three receivers. `said(name, label)` gives how a report is not all well."""
    names = [f"t-{number:04}" for number in range(2000)]
    return [
        NameStatus(
            name,
            version=1,
            receivers=tuple(
                replace(LIVE, id=label, label=label, **said(name, label) or {})
                for label in ("edge-1", "edge-2", "edge-3")
            ),
        )
        for name in names
    ]


def test_a_fleet_that_is_well_takes_one_line():
    def said(name, label):
        return {"state": "on_request", "current": False} if label == "edge-2" else {}

    assert summarise(fleet_of(said)) == "all is well: 2,000 names on 3 receivers"


def test_what_is_wrong_is_grouped_by_its_cause():
    def said(name, label):
        if label == "edge-3":
            return {"connected": False}
        if name == "t-0007":
            return {"state": "refused", "current": False, "reason": "t-0007@2 has rank 256"}
        if label == "edge-2" and name >= "t-1000":
            reason = f"cannot reserve {int(name[2:]) ** 2 - 999_999:,} bytes for {name}@1"
            return {"state": "failing", "current": False, "reason": reason}
        return None

    lines = summarise(fleet_of(said)).splitlines()
    assert [line for line in lines if not line.startswith(" ")] == [
        "3 problems: 2,000 names on 3 receivers",
        "refused: t-0007 on edge-1, edge-2",
        "failing: 1,000 names (t-1000, t-1001, t-1002, …) on edge-2",
        "silent: edge-3",
    ]
    assert lines[2:4] == [
        "  t-0007@2 has rank 256",
        "  next: mend that, or run `epaup-tx rollback t-0007`",
    ]


def test_any_number_of_causes_fits_a_screen():
    def said(name, label):
        letters = name.translate(str.maketrans("0123456789", "ghijklmnop"))
        return {"state": "failing", "current": False, "reason": letters * 200}

    lines = summarise(fleet_of(said)).splitlines()
    assert len(lines) < 24 and lines[-1].startswith("and 1,995 more causes")


def test_a_team_is_imported_watched_retired_and_deleted_by_pattern(fleet, tmp_path):
    folders = [Training(seed=n).save(tmp_path / name) for n, name in enumerate(["t-a", "t-b", "u"])]
    clash = Training(seed=9).save(tmp_path / "other/t-a")
    done = fleet.tx("publish", folders[0], clash, *folders[1:], "--json")
    assert [each["name"] for each in json.loads(done.stdout)] == ["t-a", "t-b", "u"]
    assert done.returncode == 2 and "3 of 4 done, 1 failed" in done.stderr
    assert "--name is for one" in fleet.tx("publish", *folders, "--name", "x").stderr
    with Receiver(), Client() as client:
        eventually(lambda: fleet.tx("status").stdout == "all is well: 3 names on 1 receiver\n")
        assert [each.name for each in client.status("t-*")] == ["t-a", "t-b"]
        assert fleet.tx("status", "t-*", "--all").stdout.count("1 of 1 receivers current") == 2
        assert "takes 't-a', 't-b' out of service" in fleet.tx("retire", "t-*").stderr
        assert fleet.tx("retire", "u", "x-*", "--yes").returncode == 3
        assert len(fleet.json("epaup-tx", "retire", "t-*", "--yes", "--wait")) == 2
        assert [head.version for head in client.list()] == [None, None, 1]
        assert (
            fleet.tx("delete", "t-*", "--yes").stdout == "t-a is now deleted\nt-b is now deleted\n"
        )
        assert [head.name for head in client.list()] == ["u"]


def test_the_row_of_a_canary_has_its_own_digest(trainer, tmp_path):
    stable, canary = trainer.step(), trainer.step(canary="10%")
    rows = Fleet(tmp_path).tx("history", "a").stdout.splitlines()
    assert canary.digest[:12] in rows[1] and stable.digest[:12] in rows[2]


def test_an_invite_that_expires_ends_its_streams(fleet, trainer):
    trainer.step()
    with Admin() as admin:
        with Client(invite=admin.invite(expires="2s").invite) as client:
            heads = client.watch()
            assert next(heads).name == "a"
            for call in (lambda: next(heads), client.list):
                with pytest.raises(TokenError, match="invite expired at"):
                    call()
        assert [invite.expired for invite in admin.invites()] == [False, True]


def test_an_invite_made_before_any_server_names_this_host():
    with Admin() as admin:
        assert admin.invite().address == f"{socket.gethostname()}:7443"


def test_under_ci_a_publish_founds_no_fleet(tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "true")
    folder = Training().save(tmp_path / "a")
    with Publisher() as publisher, Admin() as admin:
        with pytest.raises(InputError, match="under CI"):
            publisher.publish(folder)
        assert not (tmp_path / "home/keys").exists()
        admin.invite()
        assert publisher.publish(folder).version == 1
