"""What a publish did."""

from dataclasses import dataclass

from epaup.formats.release import Release, blob_size, source_of
from epaup.status import ReceiverInfo, canary_of
from epaup_tx.heads.commit import Committed


@dataclass(frozen=True)
class Published:
    name: str
    version: int
    digest: str
    size_bytes: int
    wire_bytes: int
    """What a receiver that holds the stable version fetches."""
    recipes: dict[str, int]
    """The bytes of each way to get it: full, delta or expand."""
    error: float
    """Relative Frobenius error of the update that ships, against the one given."""
    changes: tuple[str, ...]
    left_behind: tuple[str, ...]
    kl: float | None
    """The divergence that `check` measured."""
    unchanged: bool
    """The name already had this content, so nothing was published."""
    canary_share: float
    followers: int
    receivers: tuple[ReceiverInfo, ...]
    """With `wait`, each follower as it arrived."""
    seconds: float
    canary_of: str | None = None
    """What a canary has a share of: receivers or requests."""


def describe_commit(
    done: Committed, receivers: tuple[ReceiverInfo, ...], seconds: float
) -> Published:
    release = done.release
    sizes = _recipe_sizes(release)
    cheapest = min(size for kind, size in sizes.items() if kind != "expand")
    if done.is_held:
        cheapest = 0
    return Published(
        name=release.name,
        version=release.version,
        digest=release.digest,
        size_bytes=release.size,
        wire_bytes=0 if done.unchanged else cheapest + len(release.encoded),
        recipes=sizes,
        error=release.record.error,
        changes=tuple(release.record.changes),
        left_behind=(),
        kl=None,
        unchanged=done.unchanged,
        canary_share=done.head.body.canary_share,
        canary_of=canary_of(done.head),
        followers=len(done.followers),
        receivers=receivers,
        seconds=round(seconds, 3),
    )


def _recipe_sizes(release: Release) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for recipe in release.record.recipes:
        if recipe.embedding:
            kind = "expand"
        elif source_of(recipe) is None:
            kind = "full"
        else:
            kind = "delta"
        sizes.setdefault(kind, blob_size(recipe))
    return sizes
