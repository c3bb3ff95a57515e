"""The verbs that look after a transmitter's home."""

from pathlib import Path

from click import FloatRange, argument, command, option

from epaup.cli.command import PATH, invite_option, json_option, setting
from epaup.cli.terminal import count, print_json, print_table, progress_bar, report
from epaup.system.progress import format_bytes
from epaup_tx.cli.options import blobs_option, catalog_option, key_option, open_publisher
from epaup_tx.defaults import UPLOAD_GRACE_SECONDS


@command()
@setting("--keep", type=int, metavar="N", help="Versions to keep this time. Default: the fleet's.")
@option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@option(
    "--grace",
    type=FloatRange(0),
    default=UPLOAD_GRACE_SECONDS,
    metavar="SECONDS",
    help="How long a blob may wait for its head.",
)
@json_option
def gc(keep: int | None, dry_run: bool, grace: float, as_json: bool) -> None:
    """Delete old versions now. A running server does this by itself."""
    from epaup_tx.admin import Admin

    with Admin() as admin:
        done = admin.gc(keep, grace, dry_run=dry_run)
    releases = count(done.releases, "release")
    freed = format_bytes(done.freed_bytes)
    if dry_run:
        text = (
            f"keeping {done.keep} versions of each name would delete {releases}, and free {freed}"
        )
    else:
        text = f"deleted {releases}, and freed {freed}"
    report(done, text, as_json)
    if dry_run and not as_json:
        for version in done.versions:
            print(f"  {version}")


@command(short_help="Copy the catalog, blobs and keys, while serving.")
@argument("folder", type=PATH, metavar="DIR")
@option("--allow-damage", is_flag=True, help="Copy the rest, even if a blob is missing or wrong.")
@json_option
def backup(folder: Path, allow_damage: bool, as_json: bool) -> None:
    """Copy the catalog, blobs and keys, checking each blob, while serving.

    DIR is a new folder. To restore, stop the server, replace the home's `transmitter` folder
    with the backup's, start it, and run `recover`.
    """
    from epaup_tx.admin import Admin

    with Admin() as admin, progress_bar() as progress:
        path = admin.backup(folder, allow_damage=allow_damage, progress=progress)
    report(
        {"path": path}, f"backed up to {path}; it holds the home's keys, so keep it secret", as_json
    )


@command(short_help="Write adapters as static files, for receivers with no transmitter.")
@argument("to", metavar="DIR")
@argument("patterns", nargs=-1, metavar="[PATTERN]...")
@option("--verify", is_flag=True, help="Read what is there already, and mend what has changed.")
@invite_option
@json_option
def export(
    to: str, patterns: tuple[str, ...], verify: bool, invite: Path | None, as_json: bool
) -> None:
    """Write adapters as static files, which `epaup-rx serve --from DIR` reads.

    DIR is a folder or s3://BUCKET/PREFIX. Run it again to add what is new. An export remembers its
    patterns, and by default has all names. It holds no secret.
    """
    with open_publisher(invite) as publisher, progress_bar() as progress:
        done = publisher.export(to, patterns, verify=verify, progress=progress)
    text = f"{done.place} has {count(done.names, 'name')}, and was up to date"
    if done.added_bytes:
        text = (
            f"{done.place} has {count(done.names, 'name')}, {len(done.changed):,} of them changed: "
            f"added {format_bytes(done.added_bytes)}, removed {format_bytes(done.removed_bytes)}"
        )
    report(done, text, as_json)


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
    if catalog and not as_json:
        print("  once replicas serve them, run `epaup-tx invite --address HOST:PORT` here")


@command(short_help="After a restore, sign every name above what the fleet has seen.")
@key_option
@json_option
def recover(key: Path | None, as_json: bool) -> None:
    """After a restore, once receivers have reconnected: sign each name above all that was lost."""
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
        print_table(["NAME", "NEW HEAD", "NOW RUNS", "KNOWN TO HAVE REACHED"], rows)
    else:
        print("no name needed a new head")
