#!/usr/bin/env bash
# Train an E-PAUP adapter, and get it to a machine on a slow link that keeps dropping.
#
#   [MAX_ERROR=0.1] thin_link.sh BASE DATA [OPTIONS FOR train]
#
# BASE is a Hub id or a folder. DATA is a file of lines like {"prompt": "...", "completion": "..."}.
# The adapter is saved in ./field, and published as "field". Both machines need
# `pip install '.[peft]'`.
#
# Run these once beforehand, and copy invite.txt to the far machine. That machine needs no retry
# loop, because it reconnects and resumes by itself.
#   here:   epaup-tx serve --listen 0.0.0.0:7443 &
#           epaup-tx invite --address THIS_HOST:7443 --names field > invite.txt
#   there:  epaup-rx serve --invite invite.txt --model BASE --listen 127.0.0.1:8080
set -euo pipefail
base=$1 data=$2
shift 2

epaup-tx train --base "$base" --data "$data" --out field "$@"
epaup-tx inspect field    # This shows the error that each size would cost.

# At 1 Mbit/s, each MB takes eight seconds while the link is up. To limit the size instead of the
# error, use --max-size.
epaup-tx publish field --max-error "${MAX_ERROR:-0.1}" --wait --timeout 600
epaup-tx status field
