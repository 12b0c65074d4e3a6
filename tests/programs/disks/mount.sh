#!/usr/bin/env bash
# mount.sh KIND PROGRAM FOLDER...: mounts one new store on each folder, says "mounted", and unmounts when its input ends.
# So nothing stays mounted, however the test ends. It works in an empty folder.
set -euo pipefail
kind=$1 program=$2 folders=("${@:3}")

clear_up() {
  for folder in "${folders[@]}"; do fusermount3 -uzq "$folder" || true; done
  jobs -p | xargs -r kill -KILL 2>/dev/null
}
trap clear_up EXIT

# While all that it has started is running.
await() {
  until "$@"; do
    (($(jobs -pr | wc -l) == started && SECONDS < 100))
    sleep 0.05
  done
}

s3() {
  "${program%/*}/rclone" --config /dev/null --retries 1 --low-level-retries 1 --s3-provider SeaweedFS \
    --s3-endpoint http://127.0.0.1:8333 --s3-access-key-id owner --s3-secret-access-key test "$@"
}

# In a network of its own. SeaweedFS has sockets with fixed names in /tmp, so it gets its own, which may hide the checkout.
serve() {
  ip link set lo up
  echo '{"identities": [{"name": "owner", "credentials": [{"accessKey": "owner", "secretKey": "test"}], "actions": ["Admin"]}]}' >s3.json
  # One volume is enough, and is quicker to make.
  # shellcheck disable=SC2016
  WEED_MASTER_VOLUME_GROWTH_COPY_1=1 unshare --mount bash -c 'exec 3<"$0" && mount -t tmpfs none /tmp && cp s3.json /tmp && cd /tmp && exec /proc/self/fd/3 "$@"' \
    "$program" server -dir /tmp -ip 127.0.0.1 -master.telemetry=false -master.raftHashicorp -master.electionTimeout 300ms \
    -master.heartbeatInterval 100ms -master.volumeSizeLimitMB 4096 -volume.max 8 -s3 -s3.config s3.json >&2 &
  started=1
  await s3 mkdir :s3:data
  # Once it has a volume, it takes no write until it has run for 15 s.
  for name in first second; do await s3 copyto s3.json ":s3:data/$name"; done
  s3 delete :s3:data
}

started=0
[[ $kind != s3fs ]] || serve
for folder in "${folders[@]}"; do
  case $kind in
  strict) "$program" . "$folder" & ;;
  no-rename) "$program" . "$folder" no-rename & ;;
  s3fs)
    AWSACCESSKEYID=owner AWSSECRETACCESSKEY=test s3fs data "$folder" -f \
      -o "url=http://127.0.0.1:8333,use_path_request_style,max_stat_cache_size=0,notsup_compat_dir,attr_timeout=0,entry_timeout=0,tmpdir=$PWD" >&2 &
    ;;
  esac
  started=$((started + 1))
  await mountpoint -q "$folder"
done
echo mounted
read -r || true
