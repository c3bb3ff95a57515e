"""The verbs that look after a transmitter's home."""

from pathlib import Path

from click import FloatRange, argument, command, option

from epaup.cli.command import PATH, json_option
from epaup.cli.terminal import count, print_json, print_table, progress_bar, report
from epaup.system.progress import format_bytes
from epaup_tx.cli.options import blobs_option, catalog_option, keep_option, key_option
from epaup_tx.defaults import UPLOAD_GRACE_SECONDS


@command()
@keep_option
@option(
    "--grace",
    type=FloatRange(0),
    default=UPLOAD_GRACE_SECONDS,
    metavar="SECONDS",
    help="How long a blob may wait for its head.",
)
@json_option
def gc(keep: int, grace: float, as_json: bool) -> None:
    """Delete old versions now. A running server does this by itself."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        done = admin.gc(keep, grace)
    report(
        done,
        f"deleted {count(done.releases, 'release')}, and freed {format_bytes(done.freed_bytes)}",
        as_json,
    )


@command()
@argument("folder", type=PATH, metavar="DIR")
@json_option
def backup(folder: Path, as_json: bool) -> None:
    """Copy the catalog, blobs and keys, while serving. To restore, use the copy as EPAUP_HOME.

    DIR is a new folder.
    """
    from epaup_tx.admin import Admin

    with Admin() as admin:
        path = admin.backup(folder)
    report(
        {"path": path}, f"backed up to {path}; it holds the home's keys, so keep it secret", as_json
    )


@command()
@catalog_option
@blobs_option
@json_option
def move(catalog: str | None, blobs: str | None, as_json: bool) -> None:
    """Take this home's catalog and blobs to PostgreSQL and S3. Invites and keys stay valid."""
    from epaup_tx.admin import Admin

    with Admin() as admin, progress_bar() as progress:
        moved = admin.move(catalog, blobs, progress)
    lost = f", without {moved.missing_blobs} that were already lost" if moved.missing_blobs else ""
    text = f"moved {count(moved.names, 'name')} and {count(moved.blobs, 'blob')}{lost}"
    report(moved, f"{text}; this home uses them from now on", as_json)


@command(short_help="After a restore, sign above what receivers have seen.")
@key_option
@json_option
def recover(key: Path | None, as_json: bool) -> None:
    """After a restore, once receivers have reconnected: sign above what they have seen."""
    from epaup_tx.admin import Admin

    with Admin(key=key) as admin:
        recovered = admin.recover()
    if as_json:
        print_json(recovered)
    elif recovered:
        rows = [
            (r.name, r.sequence, r.version or "retired", r.lost_version or "retired")
            for r in recovered
        ]
        print_table(["NAME", "NEW HEAD", "NOW RUNS", "HAD REACHED"], rows)
    else:
        print("no receiver that has reported is ahead of the catalog")
