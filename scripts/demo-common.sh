# shellcheck shell=bash
# What the demonstrations share. Each starts one job in the background, as $job, with its log in $work/log.

work=$(mktemp -d)
job=
finish() {
  [[ -z $job ]] || { kill "$job" 2>/dev/null && wait "$job"; } || true
  rm -rf "$work"
}
trap finish EXIT

say() { printf '\n==> %s\n\n' "$*"; }
status() { paceline-agent status --state-dir "$work/machine-1" "$@"; }

await_line() {
  until grep -qs "$1" "$work/log"; do
    kill -0 "$job" 2>/dev/null || { echo "the job ended before it printed \"$1\"" >&2; exit 1; }
    sleep 0.1
  done
}

# The pid of machine 1's process with this role.
pid_of() {
  status --json | python3 -c '
import json, sys
processes = json.load(sys.stdin)["machines"][1]["processes"]
print(next(it["pid"] for it in processes if (it["role"], it["state"]) == (sys.argv[1], "running")))' "$1"
}
