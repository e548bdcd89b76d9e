# shellcheck shell=bash
# A host, be it the control plane or a node, is an init process in namespaces that nothing else holds.
# So killing that process takes the host's processes, mounts and network with it.

# require_state keeps `down` from deleting, or trusting the files in, a directory that `up` did not create.
require_state() {
  [[ -O $DIR && -e $DIR/$MARKER ]] || die "$DIR is not a sandbox of root's: remove it, or set JOBCACHE_SANDBOX"
}

# init_pid fails for a stopped host, even if its process id has been used again.
init_pid() { # HOST
  local pid arguments
  { read -r pid <"$DIR/hosts/$1/pid" && mapfile -d '' arguments <"/proc/$pid/cmdline"; } 2>/dev/null || return 1
  [[ ${arguments[1]:-} == "$DIR"/scripts/init-* && ${arguments[2]:-} == "$1" ]] && echo "$pid"
}

# host_command sets HOST_COMMAND to a command that starts a host's init process in the background.
host_command() { # HOST SCRIPT [UNSHARE-FLAG...]
  HOST_COMMAND=(env -i "PATH=$(<"$DIR/path")" "JOBCACHE_SANDBOX=$DIR"
    unshare --pid --net --mount "${@:3}" setsid --fork bash "$DIR/scripts/$2" "$1")
}

has_exited() { ! grep -qs '^State:\s[^Z]' "/proc/$1/status"; }

stop_host() { # HOST
  local pid
  pid=$(init_pid "$1") || return 0
  kill -KILL "$pid"
  await "$1 to stop" has_exited "$pid"
}

kill_program() { # HOST PROGRAM
  # shellcheck disable=SC2016 # the inner shell expands it
  nsenter --target "$(init_pid "$1")" --pid bash -c \
    'kill -KILL "$1" 2>/dev/null; while kill -0 "$1" 2>/dev/null; do sleep 0.05; done' - "$(<"$DIR/hosts/$1/$2.pid")"
}

on_control() { nsenter --target "$(init_pid control)" --net "$@"; }

api() { # PATH [CURL-FLAG...]
  on_control bash -c "source $DIR/scripts/common.sh && call_api \"\$@\"" - "$@"
}

start_control_plane() {
  mkdir "$DIR/hosts/control"
  host_command control init-control
  (cd / && exec "${HOST_COMMAND[@]}") >>"$DIR/logs/control.log" 2>&1 </dev/null
  await "the control plane's network" test -e "$DIR/hosts/control/booted"
}

stop_apiserver() {
  touch "$DIR/hosts/control/kube-apiserver.held"
  kill_program control kube-apiserver
}

start_apiserver() {
  rm -f "$DIR/hosts/control/kube-apiserver.held"
  await "the API server" api /readyz
}

apiserver_held() { [[ -e $DIR/hosts/control/kube-apiserver.held ]]; }
