#!/usr/bin/env bash
# Runs a command with the programs that the tests drive, installing those that are missing where it can.
# Usage: with-test-tools.sh VENV COMMAND...
set -euo pipefail
tools="$(cd "$1" && pwd)/tools"
shift
# Debian keeps PostgreSQL's server off the PATH.
postgres_folders() { printf ':%s' /usr/lib/postgresql/*/bin; }
export PATH="$PATH:$tools/bin$(postgres_folders)"

missing=()
for pair in java:default-jre-headless chromium:chromium kcat:kcat promtool:prometheus curl:curl openssl:openssl \
    initdb:postgresql; do
    command -v "${pair%%:*}" >/dev/null || missing+=("${pair##*:}")
done
if [ ${#missing[@]} -gt 0 ]; then
    if command -v apt-get >/dev/null && [ "$(id -u)" = 0 ]; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
        PATH="$PATH$(postgres_folders)"
    else
        echo "Tests that need these Debian packages will be skipped, or fail in CI: ${missing[*]}" >&2
    fi
fi

# Debian's Compose is too old to read the stack's file.
if ! docker compose version >/dev/null 2>&1 && ! command -v docker-compose >/dev/null && command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$tools" --channel conda-forge docker-compose
fi

# Segment's library needs older versions of some of ours, so it gets a folder of its own.
if ! command -v segment-python >/dev/null; then
    venv="$(dirname "$tools")"
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --target "$tools/segment" segment-analytics-python==2.4.0
    mkdir -p "$tools/bin"
    printf '#!/bin/sh\nPYTHONPATH="%s" exec "%s" "$@"\n' "$tools/segment" "$venv/bin/python" >"$tools/bin/segment-python"
    chmod +x "$tools/bin/segment-python"
fi

exec "$@"
