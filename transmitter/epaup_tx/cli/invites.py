"""The verbs that make, list and revoke invites."""

import sys

from click import argument, command, option

from epaup.cli.command import json_option
from epaup.cli.terminal import print_json, print_table
from epaup_tx.cli.options import label_option


@command(short_help="Print the secret with which another machine joins.")
@option("--role", default="receive", metavar="ROLE", help="receive or publish.")
@option(
    "--names",
    multiple=True,
    metavar="PATTERN",
    help="A name, or a prefix and '*'. Repeatable. Default: all.",
)
@option(
    "--address",
    metavar="HOST:PORT",
    help="Where the other machine finds this one. Default: --listen.",
)
@option("--expires", metavar="TIME", help="How long it works: 12h, 7d. Default: until revoked.")
@label_option
@json_option
def invite(
    role: str,
    names: tuple[str, ...],
    address: str | None,
    expires: str | None,
    label: str,
    as_json: bool,
) -> None:
    """Print the secret string with which another machine joins, as EPAUP_INVITE or --invite FILE."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        made = admin.invite(role, names or "*", label=label, address=address, expires=expires)
        has_served = admin.has_served()
    if as_json:
        print_json(made)
        return
    print(made.invite)
    until = f", until {made.expires_at}" if made.expires_at else ""
    print(f"invite {made.id} may {role}, at {made.address}{until}; keep it secret", file=sys.stderr)
    serve = "run `epaup-tx serve --listen 0.0.0.0:7443`"
    if not address and not has_served:
        print(f"  for other machines, {serve}, or `epaup-tx export`", file=sys.stderr)
    elif not address and made.address.startswith(("127.", "[::1]", "localhost:")):
        print(f"  for other machines, first {serve}, then make the invite", file=sys.stderr)


@command()
@json_option
def invites(as_json: bool) -> None:
    """List the invites that have been made."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        found = admin.invites()
    if as_json:
        print_json(found)
        return
    rows = [
        (
            i.id,
            "revoked" if i.revoked else "expired" if i.expired else i.role,
            " ".join(i.names),
            i.created_at,
            i.expires_at or "-",
            i.label,
        )
        for i in found
    ]
    print_table(["ID", "ROLE", "NAMES", "MADE", "EXPIRES", "LABEL"], rows)


@command()
@argument("id")
@json_option
def uninvite(id: str, as_json: bool) -> None:
    """Revoke an invite, and end its open streams.

    ID is the invite's id or label.
    """
    from epaup_tx.admin import Admin

    with Admin() as admin:
        revoked = admin.revoke_invite(id)
    if as_json:
        print_json(revoked)
    else:
        print(f"invite {revoked.id} is revoked")
