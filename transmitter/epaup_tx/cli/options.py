"""Options that several verbs share."""

from pathlib import Path
from typing import TYPE_CHECKING

from click import FloatRange, option

from epaup.cli.command import PATH, F, invite_option, json_option, setting

if TYPE_CHECKING:
    from epaup.client import Client
    from epaup_tx.publisher import Publisher

wait_option = option(
    "--wait", is_flag=True, help="Return once every receiver that follows the name has acted on it."
)
timeout_option = option(
    "--timeout",
    type=FloatRange(0),
    default=60,
    metavar="SECONDS",
    help="How long to wait for receivers, or behind another publish.",
)
key_option = setting(
    "--key", type=PATH, metavar="FILE", help="The publisher's key. Default: the home's."
)
root_key_option = setting(
    "--root-key", type=PATH, metavar="FILE", help="The root key. Default: the home's."
)
reason_option = option("--reason", default="", metavar="TEXT", help="Why, for the history.")
catalog_option = setting(
    "--catalog",
    metavar="URL",
    help="postgresql://USER@HOST/DATABASE, with any password in PGPASSWORD. Default: the home's.",
)
blobs_option = setting(
    "--blobs",
    metavar="URL",
    help="s3://BUCKET/PREFIX, with credentials in AWS_*, or a folder. Default: the home's.",
)
label_option = option("--label", default="", metavar="TEXT", help="What lists call it.")
name_option = option(
    "--name", metavar="NAME", help="To publish as. Default: made from the folder's."
)
base_option = option(
    "--base", metavar="MODEL", help="The base model, if the adapter's config has it wrong."
)


def signing_options(verb: F) -> F:
    """Those of every verb that signs a head."""
    return reason_option(wait_option(timeout_option(key_option(invite_option(json_option(verb))))))


def open_publisher(invite: Path | None, key: Path | None = None) -> "Publisher":
    from epaup_tx.publisher import Publisher

    return Publisher(invite=invite, key=key)


def open_client(invite: Path | None) -> "Client":
    """A client that can read this home's catalog even when its server is not running."""
    from epaup.client import Client
    from epaup.trust.invite import given_invite
    from epaup_tx.fleet.locator import HomeLocator

    return Client(_locator=HomeLocator(None, given_invite(invite)))
