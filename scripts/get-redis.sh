#!/bin/sh
# Gets redis-server for the tests if that needs no password. Without it they skip, except in CI.
set -u

from_apt() {
  [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null &&
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server
}

from_conda() {
  conda=$(command -v micromamba || command -v mamba || command -v conda) &&
    "$conda" create -y -q -p "$PWD/.tools" --override-channels -c conda-forge redis-server
}

from_brew() {
  command -v brew >/dev/null && brew install redis
}

command -v redis-server >/dev/null || from_apt || from_conda || from_brew ||
  echo "Could not get redis-server. Install it to run the Redis tests." >&2
