//! The URL of `--notify` is a secret, so it goes in a Secret and not in the pods' spec.

use serde_json::Value;

use super::{Injection, token, variables};
use crate::manifest::Object;

pub(super) const SETTING: &str = "notify";
/// On the Secret that `inject` adds, so that `uninject` removes no other.
pub(super) const ADDED: &str = "paceline/added";
const KEY: &str = "url";

pub(super) fn pass_on(injection: &mut Injection, container: &mut Value, job: &str) {
    let mut secret = injection.options.notify_secret.clone();
    if let Some(url) = injection.options.setting(SETTING).filter(|_| secret.is_none()) {
        let name = secret.insert(format!("{job}-notify"));
        injection
            .note(format!("the URL of --notify is in the Secret {name}; keep that out of version control"));
        let mut secret = token::secret(name, &Value::Null, KEY, url);
        *secret.slot("metadata.annotations").entry(ADDED) = "true".into();
        injection.added.push(secret);
    }
    secret
        .iter()
        .for_each(|secret| container.put("env", variables::from_secret("PACELINE_NOTIFY", secret, KEY)));
}
