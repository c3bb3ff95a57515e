#!/usr/bin/env bash
# Serve an adapter for each of many tenants on vLLM, and give each tenant its own API key.
# Try a new version under the name "staging", and then as a canary, which is a version on trial.
# If its metrics are good, give it to everyone and keep it for good. If not, roll it back.
# Finally, delete a tenant.
#
#   tenants.sh VLLM_URL TENANTS NEW_VERSION
#   tenants.sh http://127.0.0.1:8000 ./tenants ./acme-v2
#
# TENANTS is a folder with an adapter's folder for each of two or more tenants. Each is published as
# tenant-NAME. NEW_VERSION is a new adapter for the first of them by name, and the last is deleted.
# Start `epaup-tx serve` and vLLM as docs/tenants.md shows. Stop any `epaup-rx serve`, since this script
# runs its own. It needs curl.
# FRONT (127.0.0.1:8080) and METRICS (127.0.0.1:9090) set the addresses for requests and for metrics.
# MAX_SLOWDOWN (2) sets how many times slower than the current version the canary may be.
set -euo pipefail
if (($# != 3)); then
    echo "usage: $0 VLLM_URL TENANTS NEW_VERSION" >&2
    exit 2
fi
engine=$1
folders=("$2"/*/)
new_version=$3
front=${FRONT:-127.0.0.1:8080}
metrics=${METRICS:-127.0.0.1:9090}

# Each name gets a key that may use it alone. The receiver reads the file again when it changes.
keys=$(mktemp)
names=()
for folder in "${folders[@]}"; do
    names+=("tenant-$(basename "$folder")")
done
for name in "${names[@]}" staging; do
    echo "$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n') $name" >>"$keys"
done
first=${names[0]}
last=${names[${#names[@]} - 1]}

# One of these runs beside each vLLM replica.
epaup-rx serve --engine "vllm=$engine" --follow 'tenant-*' --follow staging \
    --listen "$front" --api-keys "$keys" --metrics "$metrics" &
trap 'kill $!; wait; rm "$keys"' EXIT
curl --silent --fail --retry 60 --retry-delay 1 --retry-all-errors "http://$front/readyz"

# call OWNER MODEL: send a request with OWNER's key. The key is piped, so that ps cannot show it.
call() {
    awk -v name="$1" '$2 == name { print "Authorization: Bearer " $1 }' "$keys" |
        curl --silent --show-error --include --header @- "http://$front/v1/completions" \
            --data "{\"model\": \"$2\", \"prompt\": \"Hello\", \"max_tokens\": 4}"
}

# ask NAME COUNT: send COUNT requests, and say which version answered.
ask() {
    for _ in $(seq "$2"); do
        call "$1" "$1" | sed -n 's/^x-epaup-version:/answered by/p'
    done
}

# Succeeds if the canary has had requests, none failed, and it is not too slow.
canary_is_good() {
    curl --silent --fail "http://$metrics/metrics" | grep -F "name=\"$1\"" |
        awk -v most="${MAX_SLOWDOWN:-2}" '
            { track = /track="canary"/ ? "canary" : /track="stable"/ ? "stable" : "" }
            /^epaup_rx_requests_total.*outcome="error"/ { failed[track] = $2 }
            /^epaup_rx_request_seconds_count/ { good[track] = $2 }
            /^epaup_rx_request_seconds_sum/ { seconds[track] = $2 }
            END {
                if (!good["canary"] || !good["stable"]) exit 1
                slowdown = seconds["canary"] / good["canary"] / (seconds["stable"] / good["stable"])
                printf "canary: %d requests, %d failed, %.2f times the latency\n",
                    good["canary"] + failed["canary"], failed["canary"], slowdown
                exit !(failed["canary"] == 0 && slowdown <= most + 0)
            }'
}

for place in "${!names[@]}"; do
    epaup-tx publish "${folders[place]}" --name "${names[place]}" --wait
done
ask "$first" 5
echo "another tenant's key gets $(call "$last" "$first" | awk 'NR == 1 { print $2 }')"

# The tenant will get a copy of this version, so exactly the same files as are tried here.
epaup-tx publish "$new_version" --name staging --label step=120 --wait
ask staging 1

# With many receivers, you would give it to 10% of them. Here there is only one.
epaup-tx publish staging@1 --name "$first" --canary 100% --wait
ask "$first" 5

if canary_is_good "$first"; then
    epaup-tx promote "$first" --reason "no errors, and fast enough" --wait
    epaup-tx pin "$first@2"
else
    epaup-tx rollback "$first" --reason "the canary failed or was slow" --wait
fi
ask "$first" 1
epaup-tx history "$first"

# Their weights are erased here and on every receiver.
epaup-tx delete staging --yes
epaup-tx delete "$last" --yes
