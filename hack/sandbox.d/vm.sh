# shellcheck shell=bash
# A node that is a virtual machine has its own kernel, systemd, SELinux, containerd 2, and XFS for the cache.
# hack/vm-image builds its disk, and init-vm boots it.

# shellcheck disable=SC2034 # nodes.sh uses it
VM_BOOT_SECONDS=900

create_vm() { # NODE KERNEL
  local host=$DIR/hosts/$1 image
  if ! image=$("$HACK/vm-image") || [[ ! -f $image/vmlinuz-$2 ]]; then
    rm -rf "$host"
    die "could not make a virtual machine with Linux '$2': JOBCACHE_SANDBOX_KERNEL may be 6.1 or 6.12"
  fi
  cp --sparse=always "$image"/{root.img,key} "$host"
  cp "$image/vmlinuz-$2" "$host/kernel"
  cp "$image/initrd-$2" "$host/initrd"
  truncate --size 8G "$host/cache.img"
}

# vm_ssh shares one connection between commands, as a new one takes seconds under emulation. A power cut closes no
# connection, so each boot has its own.
vm_ssh() { # NODE SSH-ARGUMENT...
  local host=$DIR/hosts/$1
  on_control ssh -F none -i "$host/key" -o BatchMode=yes -o LogLevel=ERROR -o StrictHostKeyChecking=no \
    -o UserKnownHostsFile=/dev/null -o ConnectTimeout=30 -o ServerAliveInterval=30 -o ControlMaster=auto \
    -o ControlPersist=yes -o "ControlPath=$host/ssh-$(cut -c-8 "$host/boot-id")" "root@$(node_address "$1")" "${@:2}"
}

on_vm() { vm_ssh "$1" -- "$(printf '%q ' "${@:2}")"; } # NODE COMMAND...

# configure_vm gives a new machine its configuration and its credentials, at the paths that they have out here.
configure_vm() { # NODE
  local host=$DIR/hosts/$1
  write_configuration "$1" "$host/node" /opt/cni/bin /etc/node/cni
  echo "FLAGS=--kubeconfig $DIR/pki/$1.conf --node-ip $(node_address "$1") --housekeeping-interval 1m" \
    "$(paste -sd' ' "$host/kubelet-flags")" >"$host/node/kubelet.env"
  tar --create --directory / "${DIR#/}"/{scripts,pki/ca.crt,pki/{admin,"$1"}.{conf,crt,key}} | on_vm "$1" tar --extract --directory /
  tar --create --directory "$host" node | on_vm "$1" tar --extract --directory /etc
  on_vm "$1" systemctl start containerd
  import_images "$1" on_vm "$1"
  on_vm "$1" sh -c 'sync && systemctl start kubelet kube-proxy'
}

await_vm() { # NODE
  local host=$DIR/hosts/$1 id
  await "$1 to boot" vm_answers_or_is_dead "$1"
  init_pid "$1" >/dev/null || return 0
  # From here on the boot id is the guest's own, which its Node object will show.
  id=$(on_vm "$1" cat /proc/sys/kernel/random/boot_id)
  vm_ssh "$1" -O exit 2>/dev/null
  echo "$id" >"$host/boot-id"
  [[ -d $host/node ]] || configure_vm "$1"
  on_vm "$1" systemctl start containerd
  import_images "$1" on_vm "$1"
}

vm_answers_or_is_dead() { ! init_pid "$1" || on_vm "$1" true; }

has_rebooted() { # NODE BOOT-ID
  local id
  id=$(on_vm "$1" cat /proc/sys/kernel/random/boot_id) && [[ $id != "$2" ]]
}

reboot_vm() { # NODE
  local before
  require_running "$1"
  is_vm "$1" || die "only a virtual machine can reboot: stop $1, and start it"
  before=$(<"$DIR/hosts/$1/boot-id")
  on_vm "$1" systemctl reboot || true # The connection may close first.
  AWAIT_SECONDS=$VM_BOOT_SECONDS await "$1 to reboot" has_rebooted "$1" "$before"
  await_node "$1"
}
