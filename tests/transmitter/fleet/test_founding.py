"""No quiet void: a new fleet is announced, an empty invite is refused, and a home is closed."""

import os
import stat
import subprocess
import sys

import pytest

from epaup import Client
from epaup.errors import InputError
from epaup.system.home import make_home
from epaup.trust.invite import given_invite, home_invite
from epaup_tx import Admin, Publisher
from tests.fleet import BIN, Fleet
from tests.synthetic import Training
from tests.transmitter.steps import enrol


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_publish_that_founds_a_fleet_says_so_once_with_no_logging_set_up(tmp_path):
    code = "import sys, epaup_tx; [epaup_tx.Publisher().publish(sys.argv[1], n) for n in 'ab']"
    command = [sys.executable, "-c", code, Training().save(tmp_path / "a")]
    [line] = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert f"founded a new fleet in {tmp_path / 'home'}" in line and "EPAUP_INVITE" in line


@pytest.mark.parametrize(
    ("variable", "value"),
    [("EPAUP_INVITE", ""), ("EPAUP_INVITE", " \n"), ("EPAUP_INVITE_FILE", "")],
)
def test_an_invite_that_is_set_but_empty_is_an_error(monkeypatch, tmp_path, variable, value):
    monkeypatch.setenv(variable, value)
    for kind in (Publisher, Client):
        with pytest.raises(InputError, match=f"{variable} is set, but empty"):
            kind()
    assert not (tmp_path / "home").exists()


def test_an_invite_file_may_hold_all_that_the_command_printed(tmp_path):
    with (tmp_path / "invite.txt").open("w") as file:
        subprocess.run([BIN / "epaup-tx", "invite"], stdout=file, stderr=file, check=True)
    assert len((tmp_path / "invite.txt").read_text().splitlines()) > 2
    assert given_invite(tmp_path / "invite.txt").fleet == home_invite(tmp_path / "home").fleet


def test_a_home_that_exists_is_closed_before_and_after_it_has_a_fleet(trainer, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    for _ in range(2):
        home.chmod(0o755)
        with Publisher() as publisher:
            publisher.publish(Training().save(tmp_path / "a"))
        assert mode_of(home) == 0o700


def test_a_shared_folder_stays_open_and_what_is_ours_in_it_is_closed(tmp_path):
    (tmp_path / "shared/store").mkdir(0o755, parents=True)
    (tmp_path / "shared").chmod(0o1777)
    assert mode_of(make_home(tmp_path / "shared")) == 0o1777
    assert {mode_of(tmp_path / "shared" / name) for name in ("store", "published")} == {0o700}


def test_text_that_is_not_utf_8_gives_one_error(trainer, tmp_path):
    latin = os.fsdecode(b"caf\xe9")
    trainer.step()
    public = enrol(tmp_path).with_suffix(".pub")
    with Admin() as admin:
        attempts = [
            lambda: admin.invite(label=latin),
            lambda: admin.enrol(public, "*", latin),
            lambda: trainer.step(labels={"by": latin}),
            lambda: trainer.step(reason=latin),
            lambda: trainer.retire("a", reason=latin),
        ]
        for attempt in attempts:
            with pytest.raises(InputError, match="not UTF-8"):
                attempt()
    done = Fleet(tmp_path).tx("invite", "--label", latin)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 2)
    assert len(trainer.history("a")) == 1
