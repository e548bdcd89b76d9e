# shellcheck shell=bash
# Gives each node a cgroup of its own, which it sees as the root. $DIR/cgroups lists the ones that hold them.

unified_cgroups() { [[ $(stat -f -c %T /sys/fs/cgroup) == cgroup2fs ]]; }

# On cgroup v2, systemd owns the tree and delegates a part of it on request.
systemd_delegates() { unified_cgroups && [[ -d /run/systemd/system ]]; }

# v1_parents prints the caller's own cgroups, so that the caller's limits hold for the nodes too.
v1_parents() {
  local controllers path mount root
  while IFS=: read -r _ controllers path; do
    [[ $controllers ]] || continue
    read -r mount root < <(findmnt -rn -t cgroup -O "$controllers" -o TARGET,FSROOT) || continue
    path=${path#"${root%/}"}
    echo "$mount${path%/}"
  done </proc/self/cgroup
}

# v2_parent prints the nearest cgroup that already enables, for its children, the controllers that kubelet needs. A
# cgroup that contains processes cannot do that.
v2_parent() {
  local group
  group=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)
  group=${group%/}
  until (($(grep -owE 'cpu|memory|pids' "$group/cgroup.subtree_control" | wc -l) == 3)); do
    [[ $group != /sys/fs/cgroup ]] ||
      die "no cgroup above this process has cpu, memory and pids in its cgroup.subtree_control: enable them in one"
    group=${group%/*}
  done
  echo "$group"
}

make_cgroup() { # PATH
  local file
  mkdir -p "$1"
  unified_cgroups && return
  for file in cpuset.cpus cpuset.mems; do # a v1 cpuset starts empty, and then admits no process
    [[ ! -f $1/$file ]] || cat "$1/../$file" >"$1/$file"
  done
}

# hand_down_controllers works only once the cgroup has no process of its own.
hand_down_controllers() { sed -E 's/[^ ]+/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"; }

create_cgroups() {
  local parents parent name
  name=jobcache-sandbox-$(cksum <<<"$DIR" | cut -d' ' -f1)
  : >"$DIR/cgroups"
  systemd_delegates && return
  if unified_cgroups; then parents=$(v2_parent); else parents=$(v1_parents); fi
  while read -r parent; do
    echo "$parent/$name" >>"$DIR/cgroups"
    make_cgroup "$parent/$name"
    ! unified_cgroups || hand_down_controllers "$parent/$name"
  done <<<"$parents"
}

# exec_in_cgroup replaces the calling shell with a command that runs in the node's cgroup.
exec_in_cgroup() { # NODE COMMAND...
  local group
  if systemd_delegates; then
    exec systemd-run --quiet --scope --collect --property Delegate=yes --property TasksMax=infinity \
      --description "jobcache sandbox node $1" "${@:2}"
  fi
  while read -r group; do
    make_cgroup "$group/$1"
    echo "$BASHPID" >"$group/$1/cgroup.procs"
  done <"$DIR/cgroups"
  exec "${@:2}"
}

remove_cgroup_tree() { [[ ! -d $1 ]] || find "$1" -depth -type d -delete; }

remove_cgroups() { # [NODE]
  local group
  [[ -f $DIR/cgroups ]] || return 0
  while read -r group; do
    await "the cgroup $group/${1:-} to empty" remove_cgroup_tree "$group/${1:-}"
  done <"$DIR/cgroups"
}

# mount_cgroups runs in a node's init, in its new cgroup and mount namespaces, over a fresh /sys.
mount_cgroups() { # VERSION
  local controllers controller
  if [[ $1 == 2 ]]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir /sys/fs/cgroup/init
    echo $$ >/sys/fs/cgroup/init/cgroup.procs
    await "the node's root cgroup to empty" hand_down_controllers /sys/fs/cgroup
    return
  fi
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    [[ $controllers ]] || continue
    mkdir "/sys/fs/cgroup/${controllers#name=}"
    mount -t cgroup -o "${controllers/name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
    [[ $controllers == *,* ]] || continue
    for controller in ${controllers//,/ }; do ln -s "$controllers" "/sys/fs/cgroup/$controller"; done
  done </proc/self/cgroup
}
