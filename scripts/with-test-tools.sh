#!/usr/bin/env bash
# Runs a command with the programs that the tests drive, installing those that are missing where it can.
# Usage: with-test-tools.sh VENV COMMAND...
set -euo pipefail
tools="$(cd "$1" && pwd)/tools"
shift
export PATH="$PATH:$tools/bin"

missing=()
for pair in java:default-jre-headless chromium:chromium kcat:kcat promtool:prometheus curl:curl openssl:openssl; do
    command -v "${pair%%:*}" >/dev/null || missing+=("${pair##*:}")
done
if [ ${#missing[@]} -gt 0 ]; then
    if command -v apt-get >/dev/null && [ "$(id -u)" = 0 ]; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
    else
        echo "Tests that need these Debian packages will be skipped, or fail in CI: ${missing[*]}" >&2
    fi
fi

# Debian's Compose is too old to read the stack's file.
if ! docker compose version >/dev/null 2>&1 && ! command -v docker-compose >/dev/null && command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$tools" --channel conda-forge docker-compose
fi

exec "$@"
