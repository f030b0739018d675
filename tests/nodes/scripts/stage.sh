#!/bin/sh
# Each stage of the tests' package. It runs on the host, and takes the stage from its own file name.
set -eu
stage=$(basename "$0" .sh)
case $stage in *-check) exit 0 ;; esac

while [ -e "/run/hold-$stage" ]; do sleep 1; done
echo "$SKYHOOK_RESOURCE_ID $stage $(cat /proc/sys/kernel/random/boot_id)" >>/var/log/stages
