#!/usr/bin/env bash
# Trains through `ray job submit` on a two-node Ray cluster, made of two network namespaces on this machine.
#
#   examples/cluster/two_nodes.sh [key=value ...]
#
# The arguments change the quickstart. The nodes reach only each other, so the model must be downloaded already.
# HIDDEN names a folder that the second node does not have. Needs `ip`, `unshare` and pip install '.[cluster]'.
set -euo pipefail

if [[ $$ != 1 ]]; then
    # In a process namespace of its own, all of Ray ends when this script does.
    exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

PYTHON=$(command -v "${PYTHON:-python}")
RAY=("$PYTHON" -m ray.scripts.scripts)
NODE=(--num-cpus 1 --object-store-memory 200000000 --disable-usage-stats)
HEAD=10.200.0.1 SECOND=10.200.0.2
export HF_HUB_OFFLINE=1
unset RAY_ADDRESS RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER
RAY_TMPDIR=$(mktemp -d /tmp/hpo-ray.XXXX)
export RAY_TMPDIR
trap 'rm -rf "$RAY_TMPDIR" 2>/dev/null || true' EXIT

unshare --net --mount sleep infinity &
holder=$!
until [[ $(cat /proc/$holder/comm) == sleep ]]; do sleep 0.1; done
on_second() { nsenter --target $holder --net --mount --wd="$PWD" "$@"; }

ip link add head type veth peer name second netns $holder
ip address add $HEAD/24 dev head
on_second ip address add $SECOND/24 dev second
for link in lo head; do ip link set $link up; done
for link in lo second; do on_second ip link set $link up; done
# Ray finds a node's own address from the default route.
ip route add default via $SECOND
on_second ip route add default via $HEAD
if [[ -n ${HIDDEN:-} ]]; then on_second mount -t tmpfs none "$HIDDEN"; fi

"${RAY[@]}" start --head --node-ip-address $HEAD --port 6379 --dashboard-host 127.0.0.1 "${NODE[@]}" >/dev/null
on_second "${RAY[@]}" start --address $HEAD:6379 --node-ip-address $SECOND "${NODE[@]}" >/dev/null

"${RAY[@]}" job submit --address http://127.0.0.1:8265 -- \
    "$PYTHON" -m hpo.trainer.main_ppo --config-name quickstart trainer.nnodes=2 trainer.n_gpus_per_node=1 "$@"
