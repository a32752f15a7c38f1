#!/bin/sh
# Starts redis-server with REDIS_PASSWORD, and with each role whose READER_, PRODUCER_, WORKER_ or ADMIN_PASSWORD is set.
# Only their hashes are written down, and none goes on a command line. Arguments go to redis-server.
set -eu
here=$(dirname "$0")
users=$(mktemp)
export LC_ALL=C # Redis exits if LANG names a locale that is not installed

hashed() { printf '#%s' "$(printf %s "$1" | sha256sum | cut -d ' ' -f 1)"; }
rules() { tr -d '\r' <"$here/roles.acl" | sed -n "s/^user $1 off //p"; }
role() { [ -z "$2" ] || echo "user $1 on $(hashed "$2") $(rules "$1")"; }

: "${REDIS_PASSWORD:?there is no default password}"
{
  # Every command of autotune, `store prune` included, and what a backup or a replica needs.
  echo "user default on $(hashed "$REDIS_PASSWORD") $(rules worker) +bgrewriteaof +bgsave +lastsave +sync +psync +replconf"
  role reader "${READER_PASSWORD:-}"
  role producer "${PRODUCER_PASSWORD:-}"
  role worker "${WORKER_PASSWORD:-}"
  role admin "${ADMIN_PASSWORD:-}"
} >"$users"
exec redis-server "$here/redis.conf" --aclfile "$users" "$@"
