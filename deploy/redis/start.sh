#!/bin/sh
# Starts redis-server with REDIS_PASSWORD, and with each role whose READER_, PRODUCER_ or WORKER_PASSWORD is set.
# Only their hashes are written down, and none goes on a command line. Arguments go to redis-server.
set -eu
here=$(dirname "$0")
users=$(mktemp)

hashed() { printf '#%s' "$(printf %s "$1" | sha256sum | cut -d ' ' -f 1)"; }
role() { [ -z "$2" ] || sed -n "s/^user $1 off /user $1 on $(hashed "$2") /p" "$here/roles.acl"; }

: "${REDIS_PASSWORD:?there is no default password}"
{
  echo "user default on $(hashed "$REDIS_PASSWORD") ~* &* +@all"
  role reader "${READER_PASSWORD:-}"
  role producer "${PRODUCER_PASSWORD:-}"
  role worker "${WORKER_PASSWORD:-}"
} >"$users"
exec redis-server "$here/redis.conf" --aclfile "$users" "$@"
