import sys
from typing import Annotated

from typer import Argument, Option

from epaup.terminal import JsonOption, print_json, print_table
from epaup_tx.cli.options import Label


def invite(
    role: Annotated[str, Option("--role", metavar="ROLE", help="receive or publish.")] = "receive",
    names: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="A name, or a prefix and '*'. Repeatable. Default: all."),
    ] = None,
    address: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT", help="Where the other machine finds this one. Default: --listen."
        ),
    ] = None,
    label: Label = "",
    as_json: JsonOption = False,
) -> None:
    """Print the secret string with which another machine joins, as EPAUP_INVITE or --invite FILE."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        made = admin.invite(role, names or "*", label=label, address=address)
    if as_json:
        print_json(made)
        return
    print(made.invite)
    print(f"invite {made.id} may {role}, at {made.address}; keep it secret", file=sys.stderr)
    if made.address.startswith(("127.", "[::1]", "localhost:")):
        print(
            "  for other machines, first run `epaup-tx serve --listen 0.0.0.0:7443`",
            file=sys.stderr,
        )


def invites(as_json: JsonOption = False) -> None:
    """List the invites that have been made."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        found = admin.invites()
    if as_json:
        print_json(found)
        return
    rows = [
        (i.id, "revoked" if i.revoked else i.role, " ".join(i.names), i.created_at, i.label)
        for i in found
    ]
    print_table(["ID", "ROLE", "NAMES", "MADE", "LABEL"], rows)


def uninvite(
    id: Annotated[str, Argument(metavar="ID", help="The invite's id or label.")],
    as_json: JsonOption = False,
) -> None:
    """Revoke an invite, and end its open streams."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        revoked = admin.revoke_invite(id)
    if as_json:
        print_json(revoked)
    else:
        print(f"invite {revoked.id} is revoked")
