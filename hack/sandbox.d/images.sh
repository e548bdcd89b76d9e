# shellcheck shell=bash
# Images wait in $DIR/images, numbered in the order of loading, so that a node that boots later gets them too.

# add_busybox_image makes busybox:local, which is also the pause image.
add_busybox_image() {
  local root=$DIR/busybox busybox
  busybox=$(command -v busybox)
  mkdir -p "$root"/{bin,etc}
  mkdir -m 1777 "$root/tmp"
  cp "$busybox" "$root/bin/busybox"
  { ldd "$busybox" 2>/dev/null || true; } | awk 'match($0, /\/[^ ]+/) { print substr($0, RSTART, RLENGTH) }' |
    xargs -r cp --dereference --parents --target-directory "$root"
  "$root/bin/busybox" --install "$root/bin" # hard links
  "$HACK/pack-image" "$root" busybox:local "$DIR/images/0000.tar" '{"Env":["PATH=/bin"],"Cmd":["sleep","2147483647"]}'
  rm -r "$root"
}

# load_image prints "loaded", or "unchanged" if this very archive was the last one loaded.
load_image() { # ARCHIVE
  local images=("$DIR"/images/*.tar) copy node imports=() import failed=
  [[ -f $1 ]] || die "no image archive at $1"
  if cmp --silent "$1" "${images[-1]}"; then
    echo unchanged
    return
  fi
  printf -v copy '%s/images/%04d.tar' "$DIR" "${#images[@]}"
  cp "$1" "$copy.part"
  mv "$copy.part" "$copy"
  for node in $(nodes); do
    init_pid "$node" >/dev/null || continue
    if is_vm "$node"; then
      import_images "$node" on_vm "$node" &
    else
      on_node "$node" bash -ec "source $DIR/scripts/common.sh; import_images $node" &
    fi
    imports+=($!)
  done
  for import in "${imports[@]}"; do wait "$import" || failed=1; done
  if [[ $failed ]]; then
    rm -f "$copy" "$DIR"/hosts/*/"imported-${copy##*/}"
    die "could not import $1"
  fi
  echo loaded
}
