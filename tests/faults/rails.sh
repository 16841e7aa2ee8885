#!/usr/bin/env bash
# Measures striping over two rails that tc holds to low rates, in one boot of the guest:
#
#   tests/rxe-vm tests/faults/rails.sh target/release/spinlane
set -euo pipefail
[[ -e /run/job/test-link ]] || { echo "rails.sh: run it under tests/rxe-vm" >&2; exit 2; }
spinlane=$1

# kv LABEL RATE_A RATE_B NICS PEER_NICS MIB
kv() {
  for rail in "0 $2" "1 $2" "2 $3" "3 $3"; do
    tc qdisc replace dev "v${rail% *}" root netem rate "${rail#* }"
  done
  printf '%-24s' "$1"
  "$spinlane" bench kv --transport verbs --nic "$4" --peer-nic "$5" --total-mib "$6" --runs 3 --json 2>&1 |
    tail -n 1
}

kv "one rail" 16mbit 16mbit rxe0 rxe1 4
kv "two rails" 16mbit 16mbit rxe0,rxe2 rxe1,rxe3 4
kv "the quarter alone" 16mbit 4mbit rxe2 rxe3 1
kv "one rail and a quarter" 16mbit 4mbit rxe0,rxe2 rxe1,rxe3 4
for interface in v0 v1 v2 v3; do tc qdisc del dev $interface root; done
