#!/bin/sh
# Says that it has started, prints $BENCH_TEXT when the gate opens, and then waits without a process of its own.
echo "$RANK $$ $PPID" >"$BENCH/reports"
if [ -n "${BENCH_TEXT:-}" ]; then
  read -r _ <"$BENCH/gate"
  cat "$BENCH_TEXT"
fi
read -r _ <"$BENCH/never"
