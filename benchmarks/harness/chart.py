"""The README's chart of delivery times."""

from matplotlib.figure import Figure


def draw(results, title, path):
    """A bar for each contender, on each link."""
    figure = Figure((9, 2.6), layout="constrained")
    for axes, (name, kinds) in zip(
        figure.subplots(1, len(results), sharey=True, squeeze=False)[0],
        results.items(),
        strict=True,
    ):
        peer = [got.peer for got in kinds.values()]
        ours = [got.epaup for got in kinds.values()]
        for shift, seconds, colour, label in (
            (-0.2, peer, "#9aa4af", "sign, nginx, curl, verify (with ZipNN where that is faster)"),
            (0.2, ours, "#1f6feb", "epaup"),
        ):
            axes.bar_label(
                axes.barh([shift, 1 + shift], seconds, 0.38, color=colour, label=label),
                fmt=" %.2f s",
            )
        axes.set(
            title=name.replace("gbit", " Gbit/s").replace("mbit", " Mbit/s"),
            xticks=[],
            xlim=(0, 1.35 * max(peer + ours)),
        )
        axes.set(yticks=[0, 1], yticklabels=["first delivery", "next step"], ylim=(1.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(path, dpi=130)
