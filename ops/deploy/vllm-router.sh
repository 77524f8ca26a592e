#!/bin/sh
# TERCET_API_KEY=secret ops/deploy/vllm-router.sh --worker-urls URL URL
# TERCET_API_KEY=secret ops/deploy/vllm-router.sh --prefill URL --prefill URL --decode URL
# Any other option of vllm-router may follow. It lets anybody in with the replicas' key, so it
# listens on loopback, behind haproxy-router.cfg.
set -eu
: "${TERCET_API_KEY:?set it to a key of the replicas}"

case " $* " in
*" --prefill "* | *" --prefill="*)
    set -- --vllm-pd-disaggregation --policy sticky_least_loaded "$@"
    ;;
*)
    set -- --policy cache_aware "$@"
    ;;
esac

# Disaggregated requests carry this variable, and all others the option.
export OPENAI_API_KEY="$TERCET_API_KEY"
# Its own retries go to the replica that has just failed, so they are left to HAProxy.
exec vllm-router \
    --api-key "$TERCET_API_KEY" \
    --host 127.0.0.1 --port 30000 \
    --prometheus-host 127.0.0.1 --prometheus-port 29000 \
    --worker-startup-check-interval 1 \
    --health-check-interval-secs 2 --health-failure-threshold 2 --health-success-threshold 1 \
    --request-timeout-secs 3600 --disable-retries \
    "$@"
