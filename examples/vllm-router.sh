#!/usr/bin/env bash
# Serves a small model on this machine's CPU through vllm-router, a prefill engine, a decode engine
# and their two sidecars. It asks one question, then serves until Ctrl-C; with --once it exits.
# PORT (default 8000) is the router's port, and the five after it are used too.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ $# -gt 1 || ${1:---once} != --once ]]; then
    echo "usage: [PORT=8000] $0 [--once]" >&2
    exit 2
fi
scripts/setup --vllm

port=${PORT:-8000}
prefill=$((port + 1)) decode=$((port + 2))
run=$(mktemp -d)
declare -A started

# Each program gets a process group of its own, so that an engine's workers end with it.
set -m
start() {
    local name=$1
    shift
    "$@" </dev/null >"$run/$name.log" 2>&1 &
    started[$name]=$!
    disown
}
stop() {
    for pid in "${started[@]}"; do kill -KILL -- "-$pid" 2>/dev/null || true; done
    rm -rf "$run"
}
trap stop EXIT
trap 'exit 130' INT TERM

check_alive() {
    for name in "${!started[@]}"; do
        if ! kill -0 "${started[$name]}" 2>/dev/null; then
            echo "$name has exited. Its log ends:" >&2
            tail -n 20 "$run/$name.log" >&2
            exit 1
        fi
    done
}
get() { curl --silent --fail --noproxy '*' "http://127.0.0.1:$1" "${@:2}"; }
wait_for() {
    until get "$1/health" >/dev/null; do
        check_alive
        sleep 1
    done
}

unset PYTHONDONTWRITEBYTECODE
export VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo UCX_NET_DEVICES=lo
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 AWS_EC2_METADATA_DISABLED=true

# NAME ROLE ENGINE_PORT SIDECAR_PORT
serve() {
    start "$1-sidecar" target/release/kvferry serve --socket "$run/$1.sock" --listen "127.0.0.1:$4"
    start "$1" .venv-vllm/bin/vllm serve .venv-vllm/model --served-model-name smollm2 \
        --host 127.0.0.1 --port "$3" --enforce-eager --dtype bfloat16 --max-model-len 4096 \
        --kv-cache-memory-bytes 536870912 --gpu-memory-utilization 0.1 \
        --kv-transfer-config '{
            "kv_connector": "KvFerryConnector",
            "kv_connector_module_path": "kvferry.vllm",
            "kv_role": "'"$2"'",
            "kv_connector_extra_config": {"socket": "'"$run/$1.sock"'"}
        }'
}

echo "Starting two sidecars and two engines, which takes about a minute. Logs are in $run."
serve prefill kv_producer $prefill $((port + 3))
serve decode kv_consumer $decode $((port + 4))
wait_for $prefill
wait_for $decode
start router .venv-vllm/bin/vllm-router --vllm-pd-disaggregation --host 127.0.0.1 --port "$port" \
    --prefill http://127.0.0.1:$prefill --decode http://127.0.0.1:$decode \
    --prometheus-host 127.0.0.1 --prometheus-port $((port + 5)) --worker-startup-check-interval 1
wait_for "$port"

question='{"model": "smollm2", "temperature": 0, "max_tokens": 32,
  "messages": [{"role": "user", "content": "What does a ferry do?"}]}'
echo "Question: What does a ferry do?"
get "$port/v1/chat/completions" --header 'Content-Type: application/json' --data "$question" |
    .venv/bin/python -c 'import json, sys
print("Answer:", json.load(sys.stdin)["choices"][0]["message"]["content"])'
get $decode/metrics | awk '/^vllm:prompt_tokens_by_source_total.*external_kv_transfer/ {
    print "Prompt tokens that decode loaded through kvferry:", $2 + 0 }'

if [[ $# -eq 0 ]]; then
    echo "Serving the model smollm2 at http://127.0.0.1:$port/v1. Press Ctrl-C to stop."
    while check_alive; do sleep 1; done
fi
