#!/bin/sh
# Stands in for NVIDIA's agent: agent MODE HOST FOLDER [INTERRUPT]
set -eu
mode=$1 host=$2 folder=$3

# NVIDIA's agent also exits 1 when a shutdown ends its work, and needs the folder even for an interrupt.
trap 'echo "Stopped by SIGTERM."; exit 1' TERM
[ -d "$host$folder" ] || { echo "There is no folder $folder on the host."; exit 1; }

[ "$mode" = interrupt ] || exec chroot "$host" /bin/sh "$folder/skyhook_dir/$mode.sh"

marker=$host$SKYHOOK_ROOT_DIR/interrupts/$SKYHOOK_RESOURCE_ID
[ ! -e "$marker" ] || exit 0
case $(echo "$4" | base64 -d) in
*node_restart*)
    mkdir -p "${marker%/*}"
    touch "$marker"
    sync
    chroot "$host" /sbin/reboot
    # A shutdown that begins at once finds the agent still running. One that is delayed lets it exit 0.
    sleep 10 &
    wait
    ;;
*no_op*) ;;
*)
    echo "This agent knows only the interrupts reboot and noop."
    exit 1
    ;;
esac
