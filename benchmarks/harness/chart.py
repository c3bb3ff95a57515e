"""The README's chart of a training step."""

from matplotlib.figure import Figure

_LINKS = {"loopback": "One machine", "1gbit": "1 Gbit/s", "100mbit": "100 Mbit/s"}
_SETTINGS = {
    "float32": "float32\n(the default)",
    "bfloat16": "bfloat16\n(recommended)",
    "max-error": "max_error=0.01",
}
_BARS = {
    "usual": ("#c9d1d9", "Usual: save and hotswap, or sign, serve, download and verify"),
    "best": ("#6e7781", "Fastest peer, unsigned: a bare file copy, or XOR and zstd"),
    "epaup": ("#1f6feb", "epaup"),
}


def draw(results, title, path):
    """A panel for each link, and in it a group of bars for each setting."""
    links = list(dict.fromkeys(row.link for row in results))
    settings = list(dict.fromkeys(row.setting for row in results))
    figure = Figure((10, 4.4), layout="constrained")
    panels = figure.subplots(1, len(links), sharey=True, squeeze=False)[0]
    legend = {}
    for axes, link in zip(panels, links, strict=True):
        for place, setting in enumerate(settings):
            bars = _bars(results[link, setting])
            for number, (kind, seconds) in enumerate(bars.items()):
                colour, label = _BARS[kind]
                height = place + 0.27 * (number - (len(bars) - 1) / 2)
                legend[label] = axes.barh(height, seconds, 0.25, color=colour)
                axes.bar_label(legend[label], fmt=" %.2f")
        axes.set(title=_LINKS[link], xticks=[], xlim=(0, 1.2 * axes.get_xlim()[1]))
        axes.set_yticks(range(len(settings)), [_SETTINGS[setting] for setting in settings])
        axes.set_ylim(len(settings) - 0.5, -0.5)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=1, frameon=False)
    figure.savefig(path, dpi=130)


def _bars(timings):
    peers = {who: timing.seconds for who, timing in timings.items() if who != "epaup"}
    bars = {}
    if peers:
        bars["usual"] = peers.get("hotswap") or peers["practice"]
        bars["best"] = min(peers.values())
    bars["epaup"] = timings["epaup"].seconds
    return bars
