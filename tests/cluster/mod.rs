//! Real pods on real Kubernetes. `make test-cluster` starts a cluster, or takes the one that is named.

mod after_the_end;
mod chart;
mod controllers;
mod gitops;
mod history;
mod launching;
mod manifests;
mod pods;
mod sharing;
mod space;
mod tensorflow;
mod tfjob_operator;
mod training;
