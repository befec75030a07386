#!/bin/sh
# Runs Codex and Claude Code against the gateway, in a network namespace that has only loopback.
set -eu
pytest=$1
shift

agents=$PWD/.tools/agents
npm install --prefix "$agents" --no-audit --no-fund --prefer-offline \
  @openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358
export PATH="$agents/node_modules/.bin:$PATH:/usr/sbin:/sbin"
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh \
  "$pytest" -rP tests/agents "$@"
