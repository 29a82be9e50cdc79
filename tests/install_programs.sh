#!/usr/bin/env bash
# Installs Debian packages that tests need, as root. Where it cannot, those tests are skipped, and say why.
set -euo pipefail
if [[ $EUID != 0 ]] || ! command -v apt-get >/dev/null || dpkg --status "$@" &>/dev/null; then exit 0; fi
apt-get update --quiet
DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "$@"
