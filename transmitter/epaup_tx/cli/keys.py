import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, confirm

from epaup.errors import InputError
from epaup.terminal import JsonOption, new_app, print_json, print_table, report
from epaup_tx.cli.options import Key, Label, RootKey

app = new_app("Make, enrol and revoke keys, and renew the TLS certificate.")


@app.command()
def make(key: Key = None, as_json: JsonOption = False) -> None:
    """Make this machine's publisher key, if it has none, and name the public half to enrol."""
    from epaup_tx.keys import make_publisher_key

    id, public = make_publisher_key(key)
    text = f"key {id[:12]}: copy {public} to the transmitter, and `epaup-tx keys enrol` it there"
    report({"id": id, "public_key": public}, text, as_json)


@app.command()
def enrol(
    public_key: Annotated[Path, Argument(metavar="FILE", help="The .pub file from `keys make`.")],
    names: Annotated[
        list[str], Option(metavar="PATTERN", help="A name, or a prefix and '*'. Repeatable.")
    ],
    label: Label = "",
    root_key: RootKey = None,
    as_json: JsonOption = False,
) -> None:
    """Let a publisher's key sign some names."""
    from epaup_tx.admin import Admin

    with Admin(root_key=root_key) as admin:
        key = admin.enrol(public_key, names, label)
    report(key, f"key {key.id[:12]} ({key.label}) may sign {', '.join(key.names)}", as_json)


@app.command("list")
def list_keys(as_json: JsonOption = False) -> None:
    """List the root key and the publishers' keys."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        keys = admin.keys()
    if as_json:
        print_json(keys)
    else:
        print_table(
            ["ID", "ROLE", "NAMES", "LABEL"],
            [(k.id[:12], k.role, " ".join(k.names), k.label) for k in keys],
        )


@app.command()
def revoke(
    id: Annotated[str, Argument(metavar="ID", help="The key's id or label.")],
    resign: Annotated[
        bool | None,
        Option("--resign/--no-resign", help="Sign its names anew, or stop them. Default: ask."),
    ] = None,
    key: Key = None,
    root_key: RootKey = None,
    as_json: JsonOption = False,
) -> None:
    """Revoke a publisher's key. What it signed stops serving, unless it is signed anew."""
    from epaup_tx.admin import Admin

    with Admin(key=key, root_key=root_key) as admin:
        if resign is None and (names := admin.signed_by(id)):
            signed = f"this key signed what is serving as {', '.join(names)}"
            if not sys.stdin.isatty():
                raise InputError(
                    signed, "add --resign to vouch for those, or --no-resign to stop them"
                )
            resign = confirm(f"{signed}.\nSign those anew, so that they keep serving?", err=True)
        names = admin.revoke_key(id, resign=bool(resign))
    fate = f"; {'signed anew' if resign else 'stopped'}: {', '.join(names)}" if names else ""
    report({"names": names, "resigned": bool(resign)}, f"the key is revoked{fate}", as_json)


@app.command()
def rotate_root(root_key: RootKey = None, as_json: JsonOption = False) -> None:
    """Replace the root key. Receivers and invites carry on."""
    from epaup_tx.admin import Admin

    with Admin(root_key=root_key) as admin:
        key = admin.rotate_root()
    report(key, f"the root key is now {key.id[:12]}; back it up", as_json)


@app.command()
def renew_tls(
    cert: Annotated[
        Path | None, Option(metavar="FILE", help="Your own certificate chain, in PEM.")
    ] = None,
    cert_key: Annotated[Path | None, Option(metavar="FILE", help="Its private key.")] = None,
    ca: Annotated[
        Path | None, Option(metavar="FILE", help="Its CA. A different CA needs new invites.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Serve a new TLS certificate, with no restart and no new invites."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        expires = admin.renew_tls(cert, cert_key, ca)
    report({"expires_at": expires}, f"the new certificate lasts until {expires}", as_json)
