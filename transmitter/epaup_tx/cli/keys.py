"""The `keys` verbs."""

import sys
from pathlib import Path

from click import Context, Group, argument, confirm, option

from epaup.cli.command import PATH, json_option
from epaup.cli.terminal import print_json, print_table, report
from epaup.errors import InputError
from epaup_tx.cli.options import key_option, label_option, root_key_option


class _InOrder(Group):
    def list_commands(self, ctx: Context) -> list[str]:
        return list(self.commands)


keys = _InOrder("keys", help="Make, enrol and revoke keys, and renew the TLS certificate.")


@keys.command(short_help="Make this machine's publisher key.")
@key_option
@json_option
def make(key: Path | None, as_json: bool) -> None:
    """Make this machine's publisher key, if it has none, and name the public half to enrol."""
    from epaup_tx.keys import make_publisher_key

    id, public = make_publisher_key(key)
    text = f"key {id[:12]}: copy {public} to the transmitter, and `epaup-tx keys enrol` it there"
    report({"id": id, "public_key": public}, text, as_json)


@keys.command()
@argument("public_key", type=PATH, metavar="FILE")
@option(
    "--names",
    multiple=True,
    required=True,
    metavar="PATTERN",
    help="A name, or a prefix and '*'. Repeatable.",
)
@label_option
@root_key_option
@json_option
def enrol(
    public_key: Path, names: tuple[str, ...], label: str, root_key: Path | None, as_json: bool
) -> None:
    """Let a publisher's key sign some names.

    FILE is the .pub file from `keys make`.
    """
    from epaup_tx.admin import Admin

    with Admin(root_key=root_key) as admin:
        key = admin.enrol(public_key, names, label)
    report(key, f"key {key.id[:12]} ({key.label}) may sign {', '.join(key.names)}", as_json)


@keys.command("list")
@json_option
def list_keys(as_json: bool) -> None:
    """List the root key and the publishers' keys."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        found = admin.keys()
    if as_json:
        print_json(found)
    else:
        print_table(
            ["ID", "ROLE", "NAMES", "LABEL"],
            [(k.id[:12], k.role, " ".join(k.names), k.label) for k in found],
        )


@keys.command()
@argument("id")
@option(
    "--resign/--no-resign", default=None, help="Sign its names anew, or stop them. Default: ask."
)
@key_option
@root_key_option
@json_option
def revoke(
    id: str, resign: bool | None, key: Path | None, root_key: Path | None, as_json: bool
) -> None:
    """Revoke a publisher's key. What it signed stops serving, unless it is signed anew.

    ID is the key's id or label.
    """
    from epaup_tx.admin import Admin

    with Admin(key=key, root_key=root_key) as admin:
        if resign is None:
            resign = _ask_to_resign(admin.signed_by(id))
        names = admin.revoke_key(id, resign=resign)
    text = "the key is revoked"
    if names:
        fate = "signed anew" if resign else "its releases stopped"
        text += f"; {fate}: {', '.join(names)}"
    report({"names": names, "resigned": resign}, text, as_json)


def _ask_to_resign(names: list[str]) -> bool:
    if not names:
        return False
    signed = f"this key signed what is serving as {', '.join(names)}"
    if not sys.stdin.isatty():
        raise InputError(signed, "add --resign to vouch for those, or --no-resign to stop them")
    return confirm(f"{signed}.\nSign those anew, so that they keep serving?", err=True)


@keys.command()
@root_key_option
@json_option
def rotate_root(root_key: Path | None, as_json: bool) -> None:
    """Replace the root key. Receivers and invites carry on."""
    from epaup_tx.admin import Admin

    with Admin(root_key=root_key) as admin:
        key = admin.rotate_root()
    report(key, f"the root key is now {key.id[:12]}; back it up", as_json)


@keys.command(short_help="Serve a new TLS certificate.")
@option("--cert", type=PATH, metavar="FILE", help="Your own certificate chain, in PEM.")
@option("--cert-key", type=PATH, metavar="FILE", help="Its private key.")
@option("--ca", type=PATH, metavar="FILE", help="Its CA. A different CA needs new invites.")
@json_option
def renew_tls(cert: Path | None, cert_key: Path | None, ca: Path | None, as_json: bool) -> None:
    """Serve a new TLS certificate, with no restart and no new invites."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        expires = admin.renew_tls(cert, cert_key, ca)
    report({"expires_at": expires}, f"the new certificate lasts until {expires}", as_json)
