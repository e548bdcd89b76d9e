# shellcheck shell=bash disable=SC2034 # the files that source this one use its variables
# Names and waits that the sandbox's commands and its hosts' init scripts share.

DIR=$(realpath -m "${JOBCACHE_SANDBOX:-/var/tmp/jobcache-sandbox}")
MARKER=jobcache-sandbox-v1
CONTROL_ADDRESS=10.77.0.1
PRIVATE_DIRECTORIES=(/var/lib /var/log /mnt /tmp) # each node has its own, kept over a reboot
NODE_DISK_SIZE=${JOBCACHE_SANDBOX_DISK:-64G}      # of the filesystem that they are on

umask 022
export JOBCACHE_SANDBOX=$DIR KUBECONFIG=$DIR/pki/admin.conf PATH=$DIR/bin:$PATH:/usr/sbin:/sbin
export KUBECACHEDIR=$DIR/kubectl-cache
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY # no proxy can be reached from inside

node_address() { echo "10.77.0.$((10 + ${1#n}))"; }
node_mac() { printf '02:77:00:00:00:%02x\n' $((10 + ${1#n})); }
pod_subnet() { echo "10.78.${1#n}.0/24"; }

is_vm() { [[ -e $DIR/hosts/$1/kernel ]]; } # NODE

die() {
  echo "sandbox: $*" >&2
  exit 1
}

await() { # WHAT COMMAND...
  local deadline=$((SECONDS + ${AWAIT_SECONDS:-180})) output
  until output=$("${@:2}" 2>&1); do
    ((SECONDS < deadline)) || die "gave up waiting for $1. $output"
    if [[ ${BOOTING:-} && -e $DIR/crashing ]]; then die "$(<"$DIR/crashing") keeps exiting"; fi
    sleep 0.2
  done
}

# call_api asks the API server from the current network namespace. It costs far less to poll than kubectl.
call_api() { # PATH [CURL-FLAG...]
  curl -q --silent --show-error --fail --max-time 10 --cacert "$DIR/pki/ca.crt" --cert "$DIR/pki/admin.crt" \
    --key "$DIR/pki/admin.key" "https://$CONTROL_ADDRESS:6443$1" "${@:2}"
}

# announce_host records the machine's own process id for this init, so it must run before /proc is replaced.
announce_host() { # HOST
  local pid
  read -r pid _ </proc/self/stat
  echo "$pid" >"$DIR/hosts/$1/pid"
  mount -t proc proc /proc
}

# join_bridge takes the link that is named after a node, in the control plane's network namespace.
join_bridge() { # NODE NAMESPACE
  nsenter --net="$2" ip link set "$1" master br0 up
  nsenter --net="$2" ip route replace "$(pod_subnet "$1")" via "$(node_address "$1")"
}

# supervise keeps a program running in the background, except while the file PROGRAM.held exists.
supervise() { # HOST PROGRAM ARGUMENT...
  local state=$DIR/hosts/$1/$2 exits=0
  while :; do
    if [[ ! -e $state.held ]]; then
      "${@:2}" &
      echo $! >"$state.pid"
      wait $! || true
      ((++exits != 5)) || echo "$2 on $1" >"$DIR/crashing"
    fi
    sleep 0.5
  done >>"$DIR/logs/$1-$2.log" 2>&1 &
}

# import_images brings this node's runtime up to date with the images loaded so far, oldest first.
import_images() { # NODE [COMMAND-THAT-RUNS-ANOTHER-ON-IT...]
  local image receipt
  for image in "$DIR"/images/*.tar; do
    receipt=$DIR/hosts/$1/imported-${image##*/}
    [[ ! -e $receipt ]] || continue
    "${@:2}" ctr --namespace k8s.io images import - <"$image" >/dev/null
    touch "$receipt"
  done
}
