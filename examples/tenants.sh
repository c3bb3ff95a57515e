#!/usr/bin/env bash
# Put every tenant's adapter on vLLM, try a new version of one as a canary, and take it back.
#
#   tenants.sh VLLM_URL TENANTS NEW_VERSION
#
# TENANTS has a folder for each tenant. NEW_VERSION is an adapter for the first of them.
# Start `epaup-tx serve` first, and vLLM as docs/engines.md shows. FRONT sets where it answers.
set -euo pipefail
if (($# != 3)); then
    echo "usage: $0 VLLM_URL TENANTS NEW_VERSION" >&2
    exit 2
fi
engine=$1 tenants=("$2"/*/) new_version=$3 front=${FRONT:-127.0.0.1:8080}
first=tenant-$(basename "${tenants[0]}")

# One of these runs beside each vLLM replica.
epaup-rx serve --engine "vllm=$engine" --follow 'tenant-*' --listen "$front" &
trap 'kill $!; wait' EXIT
curl --silent --fail --retry 30 --retry-delay 1 --retry-all-errors "http://$front/readyz"

ask() {
    curl --silent --show-error --fail --include "http://$front/v1/completions" \
        --data "{\"model\": \"$1\", \"prompt\": \"Hello\", \"max_tokens\": 4}" | grep -i x-epaup-version
}

for tenant in "${tenants[@]}"; do
    epaup-tx publish "$tenant" --name "tenant-$(basename "$tenant")" --wait
done
ask "$first"

# A share of the replicas gets the canary. With only one here, widen it to see it answer.
epaup-tx publish "$new_version" --name "$first" --canary 10% --wait
epaup-tx publish "$new_version" --name "$first" --canary 100% --wait
epaup-tx status "$first"
ask "$first"

epaup-tx rollback "$first" --wait    # or: epaup-tx promote "$first"
ask "$first"
epaup-tx history "$first"
