# shellcheck shell=bash
# Two hosts on one machine: network namespaces joined by a cable. Source lib.sh first.

# make_hosts DIR: makes node1 (10.77.0.1) and node2 (10.77.0.2). Call remove_hosts on exit.
make_hosts() {
  apt_install iproute2
  HOSTS_DIR=$1
  HOSTS_TAG=burn-ddp-$$
  local n
  for n in 1 2; do ip netns add "$HOSTS_TAG-node$n"; done
  ip -n "$HOSTS_TAG-node1" link add eth0 type veth peer name eth0 netns "$HOSTS_TAG-node2"
  for n in 1 2; do
    ip -n "$HOSTS_TAG-node$n" address add "10.77.0.$n/24" dev eth0
    ip -n "$HOSTS_TAG-node$n" link set eth0 up
    ip -n "$HOSTS_TAG-node$n" link set lo up
    # As on a stock Debian, a host's own name means loopback to it.
    printf '%s\n' '127.0.0.1 localhost' '::1 localhost' "127.0.1.1 node$n" \
      "10.77.0.$((3 - n)) node$((3 - n))" >"$HOSTS_DIR/node$n.hosts"
  done
}

# on HOST COMMAND...: runs COMMAND on that host, for at most HOST_LIMIT seconds (default 300).
on() {
  local host=$1
  shift
  # shellcheck disable=SC2016
  timeout --kill-after=10 "${HOST_LIMIT:-300}" ip netns exec "$HOSTS_TAG-$host" unshare --uts \
    sh -ec 'hostname "$1"; mount --bind "$2" /etc/hosts; shift 2; exec "$@"' \
    sh "$host" "$HOSTS_DIR/$host.hosts" "$@" </dev/null
}

# remove_hosts: ends whatever still runs on the two hosts, and removes them.
remove_hosts() {
  local namespace
  for namespace in "${HOSTS_TAG:?}"-node{1,2}; do
    ip netns pids "$namespace" | xargs --no-run-if-empty kill -KILL || true
    ip netns delete "$namespace" || true
  done
}
