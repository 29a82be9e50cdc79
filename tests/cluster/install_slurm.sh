#!/usr/bin/env bash
# Installs SLURM from Debian's packages, where that is possible. Elsewhere its test is skipped, and says why.
set -euo pipefail
if command -v slurmctld slurmd munged ip | wc -l | grep -qx 4 || [[ $EUID != 0 ]] || ! command -v apt-get >/dev/null; then
  exit 0
fi
apt-get update --quiet
DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends \
  slurmctld slurmd slurm-client munge iproute2
