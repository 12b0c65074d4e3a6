//! Kubeflow's MPIJob. An MPI process cannot be started again by itself, so the agent runs `mpirun` as a whole.

use serde_json::Value;

use super::template::Place;
use super::{Injection, pod};
use crate::manifest::Object;

const LAUNCHER: &str = "spec.mpiReplicaSpecs.Launcher";

pub(super) fn rewrite(injection: &mut Injection, job: &mut Value) -> Result<(), String> {
    if !injection.covers(job.at(LAUNCHER).at("template")) {
        return Ok(());
    }
    if injection.options.machines.is_some() || injection.spares > 0 {
        return Err("mpirun's own options set its size, so leave out --machines and --spares".into());
    }
    if job.at("spec.runLauncherAsWorker") == true {
        return Err(
            "with runLauncherAsWorker, some ranks would take the agent's variables for their own".into()
        );
    }
    let place = Place::under(job, "training.kubeflow.org/job-name", &["-launcher".into()])?;
    let place = Place { pods: 1, machine: "0".into(), leader: "localhost".into(), ..place };
    let launcher = job.slot(LAUNCHER);
    pod::rewrite(injection, launcher.slot("template"), &place)?;
    // Its controller cannot tell a verdict from a lost pod.
    launcher.set("restartPolicy", "Never");
    launcher.delete("template.spec.restartPolicy");
    job.set("spec.runPolicy.backoffLimit", 0);
    injection.warn(
        "the agent restarts mpirun in the Launcher, whose loss ends the job; the Workers pass through, so it sees \
         their ranks only by their output",
    );
    Ok(())
}
