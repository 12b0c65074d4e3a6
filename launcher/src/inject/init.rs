//! The user's init containers, under a controller that does not end a job for their failure.

use serde_json::{Value, json};

use super::volumes::{FOLDER, OURS};
use super::{AGENT, Injection};
use crate::manifest::Object;

/// Puts each behind `agent init`, so that its failure becomes the agent's, which is final.
pub(super) fn report_failures(injection: &mut Injection, template: &mut Value) {
    // The agent has to be installed before they run.
    template.edit_list("spec.initContainers", |all| all.sort_by_key(|it| it.text("name") != OURS));
    for container in template.each("spec.initContainers") {
        let (name, command) = (container.text("name").to_owned(), container.items("command"));
        match command.first() {
            _ if name == OURS || container.text("restartPolicy") == "Always" => {}
            Some(program) if program == AGENT => {}
            Some(_) => {
                let wrapper = [AGENT, "init", &name, "--"].map(Value::from);
                container.set("command", [&wrapper, command].concat());
                container.include("volumeMounts", json!({"name": OURS, "mountPath": FOLDER}));
            }
            None => injection.warn(format!(
                "a failure of init container {name} would not end the job; give it a `command`, so that the agent can report one"
            )),
        }
    }
}
