# shellcheck shell=bash
# Creates, starts, stops and removes nodes and their extra disks. What runs inside a node is in init-node.

nodes() { find "$DIR/hosts" -mindepth 1 -maxdepth 1 -name 'n*' -printf '%f\n' 2>/dev/null | sort -V || true; }

require_node() { [[ $1 =~ ^n[0-9]+$ && -d $DIR/hosts/$1 ]] || die "no node '$1'; there are: $(nodes | xargs)"; }

require_running() {
  require_node "$1"
  init_pid "$1" >/dev/null || die "$1 is stopped: run 'hack/sandbox start $1'"
}

on_node() { # NODE COMMAND...
  if is_vm "$1"; then
    on_vm "$@"
  else
    nsenter --target "$(init_pid "$1")" --mount --uts --ipc --net --pid --cgroup env -u TMPDIR "${@:2}"
  fi
}

in_control_mounts() { nsenter --target "$(init_pid control)" --mount --pid "$@"; }

# create_filesystem gives a node a sparse ext4 image, so that kubelet's free space and inodes are not the machine's.
# The control plane keeps it mounted, and the link "root" leads there: a stopped node's files can still be read,
# and the machine itself gets no mount.
create_filesystem() { # NODE
  local host=$DIR/hosts/$1
  mkdir "$host/filesystem"
  truncate --size "$NODE_DISK_SIZE" "$host/filesystem.img" &&
    mkfs.ext4 -q -m 0 -b 4096 -i 16384 -E lazy_itable_init=1,lazy_journal_init=1 "$host/filesystem.img" &&
    in_control_mounts mount -o loop,discard,noinit_itable "$host/filesystem.img" "$host/filesystem" || return 1
  in_control_mounts findmnt --noheadings --output SOURCE "$host/filesystem" >"$host/device"
  losetup --direct-io=on "$(<"$host/device")" 2>/dev/null || true # where it works, no page is cached twice
  ln -s "/proc/$(init_pid control)/root$host/filesystem" "$host/root"
}

create_node() { # NODE [KUBELET-FLAG...]
  local host=$DIR/hosts/$1 directory
  mkdir -p "$host/disks"
  if [[ ${JOBCACHE_SANDBOX_KERNEL:-} ]]; then
    create_vm "$1" "$JOBCACHE_SANDBOX_KERNEL"
  elif create_filesystem "$1"; then
    for directory in "${PRIVATE_DIRECTORIES[@]}"; do mkdir -p "$host/root$directory"; done
    chmod 1777 "$host/root/tmp"
  else
    rm -rf "$host"
    die "could not make a filesystem of size '$NODE_DISK_SIZE' for $1"
  fi
  printf '%s\n' "${@:2}" | sed '/^$/d' >"$host/kubelet-flags"
  create_kubeconfig "$1" "/O=system:nodes/CN=system:node:$1" "$(node_address "$1")"
}

start_node() { # NODE
  local script=init-node
  cat /proc/sys/kernel/random/uuid >"$DIR/hosts/$1/boot-id"
  ! is_vm "$1" || script=init-vm
  host_command "$1" $script --uts --ipc --cgroup
  # The node attaches itself to the control plane's bridge through descriptor 3.
  (cd / && exec_in_cgroup "$1" "${HOST_COMMAND[@]}") \
    >>"$DIR/logs/$1.log" 2>&1 </dev/null 3<"/proc/$(init_pid control)/ns/net"
  await "$1 to start" init_pid "$1"
}

kubelet_healthy() { on_node "$1" curl -q --silent --fail --max-time 5 http://127.0.0.1:10248/healthz; }

# node_ready compares the boot id, because the Node object still says Ready for a while after the node has stopped.
node_ready() {
  local node
  node=$(api "/api/v1/nodes/$1?pretty=false") || return 1
  [[ $node == *"$(<"$DIR/hosts/$1/boot-id")"* && $node == *'"reason":"KubeletReady"'* && $node != *'"node.kubernetes.io/not-ready"'* ]]
}

ready_or_dead() { ! init_pid "$1" || if apiserver_held; then kubelet_healthy "$1"; else node_ready "$1"; fi; }

await_node() {
  if is_vm "$1"; then
    # shellcheck disable=SC2034 # await uses it
    local AWAIT_SECONDS=$VM_BOOT_SECONDS
    await_vm "$1"
  fi
  await "$1 to be ready" ready_or_dead "$1"
  init_pid "$1" >/dev/null || die "$1 failed to boot: $(tail -n 5 "$DIR/logs/$1.log")"
  ! is_vm "$1" || on_vm "$1" chcpu --enable 1 >/dev/null # init-vm says why
}

boot_node() {
  require_node "$1"
  if ! init_pid "$1" >/dev/null; then
    stop_node "$1" # tidies up after one that died by itself
    start_node "$1"
  fi
  await_node "$1"
}

loops_detached() { ! grep -qsF "$1" /sys/block/loop*/loop/backing_file; } # DIRECTORY/

stop_node() {
  # Remove the network link first, because after a real power cut peers are not told that their connections closed.
  ! init_pid control >/dev/null || on_control ip link delete "$1" 2>/dev/null || true
  stop_host "$1"
  remove_cgroups "$1"
  await "$1's loop devices to detach" loops_detached "$DIR/hosts/$1/disks/"
}

add_node() { # [KUBELET-FLAG...]
  local index=1
  # A removed node's certificate stays, so its name is not used again while its pods await collection.
  # mkdir is atomic, so two concurrent calls never get the same name.
  until [[ ! -e $DIR/pki/n$index.crt ]] && mkdir "$DIR/hosts/n$index" 2>/dev/null; do
    ((++index < 245)) || die "no address is left for another node"
  done
  create_node "n$index" "$@"
  boot_node "n$index"
  echo "n$index"
}

remove_node() {
  require_node "$1"
  stop_node "$1"
  on_control kubectl delete node "$1" --ignore-not-found >/dev/null
  is_vm "$1" || in_control_mounts umount --lazy "$DIR/hosts/$1/filesystem"
  rm -rf --one-file-system "$DIR/hosts/$1"
}

restart_kubelet() {
  require_running "$1"
  if is_vm "$1"; then on_vm "$1" systemctl restart kubelet; else kill_program "$1" kubelet; fi
  await "$1's kubelet" kubelet_healthy "$1"
}

disk_file() { # NODE NAME
  [[ $2 =~ ^[[:alnum:]][[:alnum:]_-]*$ ]] || die "a disk's name may hold only letters, digits, _ and -, not '$2'"
  echo "$DIR/hosts/$1/disks/$2"
}

add_disk() { # NODE NAME SIZE
  local file
  require_running "$1"
  ! is_vm "$1" || die "$1 is a virtual machine, which takes no further disks"
  file=$(disk_file "$1" "$2")
  [[ ! -e $file ]] || die "$1 has a disk named $2 already"
  if ! { truncate --size "$3" "$file" && mkfs.ext4 -q -m 0 -b 4096 "$file" &&
    on_node "$1" mount -o loop,X-mount.mkdir "$file" "/mnt/$2"; }; then
    rm -f "$file"
    die "could not make a disk of size '$3'"
  fi
}

remove_disk() { # NODE NAME
  local file
  require_node "$1"
  file=$(disk_file "$1" "$2")
  [[ -e $file ]] || die "$1 has no disk named $2"
  if init_pid "$1" >/dev/null && on_node "$1" mountpoint -q "/mnt/$2"; then on_node "$1" umount --lazy "/mnt/$2"; fi
  rm -rf "$file" "$DIR/hosts/$1/root/mnt/$2"
}
