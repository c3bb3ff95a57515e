"""The verbs that look after a transmitter's home."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from epaup.progress import format_bytes
from epaup.terminal import JsonOption, count, print_json, print_table, progress_bar, report
from epaup_tx.cli.options import Keep, Key
from epaup_tx.cli.serve import Blobs, Catalog
from epaup_tx.defaults import KEEP_VERSIONS, UPLOAD_GRACE_SECONDS


def gc(
    keep: Keep = KEEP_VERSIONS,
    grace: Annotated[
        float, Option(metavar="SECONDS", help="How long a blob may wait for its head.")
    ] = UPLOAD_GRACE_SECONDS,
    as_json: JsonOption = False,
) -> None:
    """Delete old versions now. A running server does this by itself."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        done = admin.gc(keep, grace)
    report(
        done,
        f"deleted {count(done.releases, 'release')}, and freed {format_bytes(done.freed_bytes)}",
        as_json,
    )


def backup(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new folder.")],
    as_json: JsonOption = False,
) -> None:
    """Copy the catalog, blobs and keys, while serving. To restore, use the copy as EPAUP_HOME."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        path = admin.backup(folder)
    report(
        {"path": path}, f"backed up to {path}; it holds the home's keys, so keep it secret", as_json
    )


def move(catalog: Catalog = None, blobs: Blobs = None, as_json: JsonOption = False) -> None:
    """Take this home's catalog and blobs to PostgreSQL and S3. Invites and keys stay valid."""
    from epaup_tx.admin import Admin

    with Admin() as admin, progress_bar() as progress:
        moved = admin.move(catalog, blobs, progress)
    lost = f", without {moved.missing_blobs} that were already lost" if moved.missing_blobs else ""
    text = f"moved {count(moved.names, 'name')} and {count(moved.blobs, 'blob')}{lost}"
    report(moved, f"{text}; this home uses them from now on", as_json)


def recover(key: Key = None, as_json: JsonOption = False) -> None:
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
