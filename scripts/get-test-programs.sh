#!/bin/sh
# Gets the programs that the tests run, if that needs no password. Without one, its tests skip,
# except in CI.
set -u

have() {
  command -v "$1" >/dev/null
}

from_apt() {
  [ "$(id -u)" = 0 ] && have apt-get && apt-get update -qq &&
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$1"
}

from_conda() {
  conda=$(command -v micromamba || command -v mamba || command -v conda) &&
    "$conda" "$([ -d .tools ] && echo install || echo create)" -y -q -p "$PWD/.tools" \
      --override-channels -c conda-forge "$1"
}

have redis-server || from_apt redis-server || from_conda redis-server ||
  { have brew && brew install redis; } ||
  echo "Could not get redis-server. Install it to run the Redis tests." >&2

have nginx || [ -x /usr/sbin/nginx ] || from_apt nginx || { have brew && brew install nginx; } ||
  echo "Could not get nginx. Install it to run the proxy test." >&2

have promtool || from_apt prometheus || from_conda prometheus ||
  echo "Could not get Prometheus. Install it to run the dashboard's tests." >&2

have wget || from_apt wget || echo "Could not get wget, which a health check runs." >&2

have helm || from_conda kubernetes-helm ||
  echo "Could not get Helm. Install it to run the chart's tests." >&2

# Debian's docker-compose is the retired version 1.
docker compose version >/dev/null 2>&1 || have docker-compose || from_conda docker-compose ||
  echo "Could not get Docker Compose. Install it to run the compose file's tests." >&2

have chromium || have chromium-browser || have google-chrome || from_apt chromium ||
  echo "Could not get Chromium. Put it on PATH to run the playground's tests." >&2
