//! Whether an interpreter that was parked for one attempt will do for another, and what to tell it.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;

use paceline_model::libraries::LATE_VARIABLES;

use crate::process::ProcessPlan;
use crate::python;

fn may_come_late(name: &str) -> bool {
    LATE_VARIABLES
        .iter()
        .any(|late| late.strip_suffix('*').map_or(name == *late, |start| name.starts_with(start)))
}

/// Words that each end in a zero byte: the command's length, where its script's arguments begin, the
/// command, and `NAME=VALUE` or `NAME` for each variable that changes. The error says why it will not do.
pub fn orders(parked: &ProcessPlan, wanted: &ProcessPlan) -> Result<Vec<u8>, String> {
    // Behind uv only the interpreter knows its own command, so it is sent none, and no word may change.
    let command = if python::is_behind_uv(&wanted.command) { &[] } else { &*wanted.command };
    let first_argument = python::script_arguments(command).unwrap_or(0);
    let fixed = if command.is_empty() { wanted.command.len() } else { first_argument };
    if parked.command.get(..fixed) != wanted.command.get(..fixed) {
        return Err("its command has changed".into());
    }
    let (before, now) = (&parked.variables.0, &wanted.variables.0);
    let names: BTreeSet<_> =
        before.keys().chain(now.keys()).filter(|name| before.get(*name) != now.get(*name)).collect();
    // One that is no longer generated would have to get the pod's own value back.
    if let Some(name) = names.iter().find(|name| !may_come_late(name) || !now.contains_key(**name)) {
        return Err(format!("{name} has changed, and a library may have read it as it was imported"));
    }
    let change =
        |name: &&&str| wanted.variables.get(name).map_or(name.to_string(), |value| format!("{name}={value}"));
    let counts = [command.len(), first_argument].map(|count| count.to_string().into_bytes());
    let command = command.iter().map(|word| word.as_bytes().to_vec());
    let words = counts.into_iter().chain(command).chain(names.iter().map(|name| change(name).into_bytes()));
    Ok(words.flat_map(|word| word.into_iter().chain([0])).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::{Role, Variables};

    fn plan(command: &str, variables: &[(&'static str, Option<&str>)]) -> ProcessPlan {
        let variables =
            Variables(variables.iter().map(|(name, value)| (*name, value.map(String::from))).collect());
        ProcessPlan::new(Role::Trainer, 0, command.split(' ').map(Into::into).collect(), variables)
    }

    #[test]
    fn only_what_changes_is_sent_and_only_if_it_may_come_late() {
        let threads = ("OMP_NUM_THREADS", Some("4"));
        let parked = plan("python -u t.py 1", &[("MASTER_PORT", Some("1")), ("PET_X", Some("x")), threads]);
        let next = plan("python -u t.py 2", &[("MASTER_PORT", Some("2")), ("PET_X", None), threads]);
        assert_eq!(orders(&parked, &next).unwrap(), b"4\x003\0python\0-u\0t.py\x002\0MASTER_PORT=2\0PET_X\0");

        let mut other = next.clone();
        other.variables.set("OMP_NUM_THREADS", 2);
        assert!(orders(&parked, &other).unwrap_err().starts_with("OMP_NUM_THREADS has changed"));
        assert!(
            orders(&parked, &ProcessPlan { command: plan("python -u u.py 1", &[]).command, ..next }).is_err()
        );
    }
}
