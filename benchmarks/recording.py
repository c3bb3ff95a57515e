"""Record a command's output as an animated SVG. Long pauses are shortened; nothing else is changed."""

import argparse
import subprocess
import textwrap
import time
from html import escape
from pathlib import Path

COLUMNS, LINE, LONGEST_PAUSE, HOLD = 100, 19, 1.2, 12


def record(command):
    """Each line, with the second at which it is shown."""
    lines, clock, last = [], 0.0, time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="")
            now = time.monotonic()
            clock, last = clock + min(LONGEST_PAUSE, now - last), now
            lines += [
                (clock, part)
                for part in textwrap.wrap(line, COLUMNS, subsequent_indent="    ") or [""]
            ]
    if process.returncode:
        raise SystemExit(process.returncode)
    return lines


def draw(lines):
    total, rows = lines[-1][0] + HOLD, []
    for number, (shown, text) in enumerate(lines):
        colour = "#7ee787" if text.startswith("$") else "#e6edf3"
        reveal = f'values="0;1" keyTimes="0;{shown / total:.4f}" dur="{total:.1f}s"'
        rows.append(
            f'<text x="16" y="{28 + LINE * number}" fill="{colour}" xml:space="preserve">{escape(text)}'
            f'<animate attributeName="opacity" calcMode="discrete" {reveal} repeatCount="indefinite"/></text>'
        )
    size = f"{32 + 8 * COLUMNS} {28 + LINE * len(lines)}"
    font = 'font-family="monospace" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}" {font}>'
    return "\n".join(
        [opening, '<rect width="100%" height="100%" rx="8" fill="#0d1117"/>', *rows, "</svg>\n"]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    args.out.write_text(draw(record(args.command)))


if __name__ == "__main__":
    main()
