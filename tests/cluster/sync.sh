#!/usr/bin/env bash
# Syncs a chart as Argo CD does: it renders with no cluster, runs Helm's hooks around the apply, and prunes.
#
#   sync.sh client|server CHART [HELM-OPTION...]
#
# The file `synced` remembers what the last sync applied.
set -euo pipefail
apply=(apply)
[[ $1 == client ]] || apply+=(--server-side --force-conflicts --field-manager argocd-controller)
kubectl() { command kubectl --namespace "$PACELINE_NAMESPACE" "$@"; }

helm template paceline "${@:2}" --namespace "$PACELINE_NAMESPACE" | kubectl create --dry-run=client -o json -f - >rendered

run_hooks() {
  jq --arg event "$1" 'select(.metadata.annotations["helm.sh/hook"] // "" | contains($event))' rendered >hooks
  [[ -s hooks ]] || return 0
  jq -s 'sort_by(.metadata.annotations["helm.sh/hook-weight"] // "0" | tonumber)[]' hooks | kubectl create -f -
  jq 'select(.kind == "Job")' hooks | kubectl wait --for condition=Complete --timeout 2m -f -
  kubectl delete -f hooks
}

run_hooks pre-upgrade
jq 'select(.metadata.annotations["helm.sh/hook"] == null)' rendered >objects
kubectl "${apply[@]}" -f objects -o name | sort >applied
touch synced
for object in $(comm -23 synced applied); do kubectl delete "$object"; done
mv applied synced
kubectl rollout status deployment --timeout 2m
run_hooks post-upgrade
