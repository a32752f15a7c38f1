#!/bin/sh
# Starts redis-server with REDIS_PASSWORD, and with each role whose READER_, PRODUCER_, WORKER_ or ADMIN_PASSWORD is set.
# Only their hashes are written down, and none goes on a command line. Arguments go to redis-server.
set -eu
here=$(dirname "$0")
users=$(mktemp)
export LC_ALL=C # Redis exits if LANG names a locale that is not installed

hashed() { printf '#%s' "$(printf %s "$1" | sha256sum | cut -d ' ' -f 1)"; }

# user NAME PASSWORD [ROLE [MORE_RULES]]
user() {
  [ -n "$2" ] || return 0
  rules=$(tr -d '\r' <"$here/roles.acl" | sed -n "s/^user ${3:-$1} off //p" | sed 's/ *$//')
  [ -n "$rules" ] || { echo "$here/roles.acl has no line that starts with 'user ${3:-$1} off '" >&2; exit 1; }
  echo "user $1 on $(hashed "$2") $rules${4:+ $4}"
}

: "${REDIS_PASSWORD:?there is no default password}"
{
  # Every command of autotune, `store prune` included, and what a backup or a replica needs.
  user default "$REDIS_PASSWORD" worker "+bgrewriteaof +bgsave +lastsave +sync +psync +replconf"
  user reader "${READER_PASSWORD:-}"
  user producer "${PRODUCER_PASSWORD:-}"
  user worker "${WORKER_PASSWORD:-}"
  user admin "${ADMIN_PASSWORD:-}"
} >"$users"
exec redis-server "$here/redis.conf" --aclfile "$users" "$@"
