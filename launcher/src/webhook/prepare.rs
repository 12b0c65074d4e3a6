//! `paceline prepare-chart`: the chart's hook. It makes what is random, so that the chart renders the same each time.

use std::collections::BTreeMap;
use std::error::Error;
use std::process::ExitCode;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clap::{ArgMatches, Command};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use paceline_model::{exit_code, keys, text};
use paceline_plan::settings::{Env, Reader, Setting};
use paceline_plan::{parse, settings};
use paceline_support::{console, log};
use serde_json::{Value, json};

use super::history_volume::{self, Claim};
use crate::cluster::{self, Destination};
use crate::inject::token;
use crate::manifest::Object;

pub(crate) const NAME: &str = "prepare-chart";

const MASTER_KEY: &str = "paceline-master-key";
const METRICS_TOKEN: &str = "paceline-metrics";
const CERTIFICATE: &str = "paceline-webhook-certificate";
const CONFIGURATION: &str = "paceline";
/// Chart 0.1.0 rendered these two, so a sync prunes them once this hook has run.
const RENDERED_KEY: &str = "paceline-coordinator";
const RENDERED_CERTIFICATE: &str = "paceline-webhook";

settings!(SETTINGS {
    MASTER_KEYS: "master-keys" "N,...", "The numbers of the master keys to have, the current one first";
    WEBHOOKS: "webhooks" "JSON", "The webhooks that the chart renders, which lack a caBundle";
    OWN_CERTIFICATE: "certificate-secret" "NAME", "The Secret with the webhook's certificate [default: one is made]";
    HISTORY_CLAIM: "history-claim" "NAME", "The claim for the history, which must be able to get a volume";
    HISTORY_CLASS: "history-class" "NAME", "Its StorageClass [default: the cluster's]";
    OWN_CLAIM: "existing-claim" "", "The chart does not make that claim";
});

type Outcome<T> = Result<T, Box<dyn Error>>;
/// What a Secret holds. It is empty if there is no such Secret.
type Data = BTreeMap<String, String>;

pub(crate) fn command() -> Command {
    Command::new(NAME)
        .about("Make the Helm chart's keys and certificate; the chart runs this")
        .hide(true)
        .args(SETTINGS.iter().chain(cluster::SETTINGS).map(Setting::arg))
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let mut reader = Reader::new(flags, env);
    let destination = Destination::read(&mut reader);
    let (numbers, own) = (reader.get(MASTER_KEYS, parse::text), reader.get(OWN_CERTIFICATE, parse::text));
    let webhooks = reader.get(WEBHOOKS, |it| serde_json::from_str(it).map_err(|error| error.to_string()));
    let (class, is_the_users) =
        (reader.get(HISTORY_CLASS, parse::text), reader.value(OWN_CLAIM, parse::switch));
    let claim = reader.get(HISTORY_CLAIM, parse::text).map(|name| Claim { name, class, is_the_users });
    reader.finish()?;
    log::start(std::io::stderr, None);
    Ok(cluster::on_cluster(&destination, async |cluster| {
        let (client, namespace) = cluster.into_parts();
        let chart = Chart { secrets: Api::namespaced(client.clone(), &namespace), client, namespace };
        let prepare = async {
            if let Some(claim) = &claim
                && let Some(why) = history_volume::obstacle(&chart.client, &chart.namespace, claim).await?
            {
                return Err(why.into());
            }
            chart.prepare(numbers.as_deref(), webhooks, own.as_deref()).await
        };
        match prepare.await {
            Ok(()) => Ok(ExitCode::SUCCESS),
            Err(error) if error.is::<kube::Error>() => Err(text::explain(&*error)),
            // The Job does not try again after this code.
            Err(mistake) => Ok(console::fail(exit_code::BAD_SETTINGS, &mistake.to_string())),
        }
    }))
}

struct Chart {
    client: Client,
    secrets: Api<Secret>,
    namespace: String,
}

impl Chart {
    async fn prepare(
        &self,
        numbers: Option<&str>,
        webhooks: Option<Vec<Value>>,
        own: Option<&str>,
    ) -> Outcome<()> {
        if let Some(numbers) = numbers {
            let rendered = self.read(RENDERED_KEY).await?;
            let stored = |kept: Data| if kept.is_empty() { rendered } else { kept };
            self.update(MASTER_KEY, |kept| Ok(master_keys(stored(kept), numbers, token::random)?)).await?;
        }
        self.provide(METRICS_TOKEN, || Ok([("token".into(), token::random()?)].into())).await?;
        let Some(webhooks) = webhooks else { return Ok(()) };
        if own.is_none() {
            let rendered = self.read(RENDERED_CERTIFICATE).await?;
            self.provide(CERTIFICATE, || if rendered.is_empty() { self.certificate() } else { Ok(rendered) })
                .await?;
        }
        self.trust(webhooks, own).await
    }

    /// It is its own authority, and does not expire.
    fn certificate(&self) -> Outcome<Data> {
        let made = rcgen::generate_simple_self_signed([format!("paceline-webhook.{}.svc", self.namespace)])?;
        Ok([("tls.crt".into(), made.cert.pem()), ("tls.key".into(), made.signing_key.serialize_pem())].into())
    }

    /// Writes the webhooks whole, before the sync does, so that a new one is never without its caBundle.
    async fn trust(&self, mut webhooks: Vec<Value>, own: Option<&str>) -> Outcome<()> {
        let configurations = Api::<MutatingWebhookConfiguration>::all(self.client.clone());
        // At the first installation it is there only for the second run.
        if configurations.get_opt(CONFIGURATION).await?.is_none() {
            return Ok(());
        }
        // Pods serve the chart's certificate until those with the user's have replaced them.
        let charts =
            authority(&self.read(CERTIFICATE).await?).or(authority(&self.read(RENDERED_CERTIFICATE).await?));
        let mut bundle = charts.unwrap_or_default();
        if let Some(own) = own {
            let data = data_of(&self.secrets.get(own).await?);
            bundle += &authority(&data).ok_or(format!("the Secret {own} has no tls.crt"))?;
        }
        webhooks.iter_mut().for_each(|it| it.set("clientConfig.caBundle", BASE64_STANDARD.encode(&bundle)));
        let how = PatchParams { field_manager: Some("paceline".into()), ..PatchParams::default() };
        configurations.patch(CONFIGURATION, &how, &Patch::Merge(json!({"webhooks": webhooks}))).await?;
        Ok(())
    }

    async fn read(&self, name: &str) -> Outcome<Data> {
        Ok(self.secrets.get_opt(name).await?.as_ref().map(data_of).unwrap_or_default())
    }

    async fn provide(&self, name: &str, make: impl FnOnce() -> Outcome<Data>) -> Outcome<()> {
        self.update(name, |kept| if kept.is_empty() { make() } else { Ok(kept) }).await
    }

    /// Fails if another run has written the Secret meanwhile, because pods may have read that one's key.
    async fn update(&self, name: &str, change: impl FnOnce(Data) -> Outcome<Data>) -> Outcome<()> {
        let mut secret = self.secrets.get_opt(name).await?.unwrap_or_default();
        let data = change(data_of(&secret))?;
        if data == data_of(&secret) {
            return Ok(());
        }
        secret.data = Some(data.into_iter().map(|(key, value)| (key, ByteString(value.into()))).collect());
        match secret.metadata.name.replace(name.into()) {
            Some(_) => self.secrets.replace(name, &PostParams::default(), &secret).await?,
            None => self.secrets.create(&PostParams::default(), &secret).await?,
        };
        tracing::info!("wrote the Secret {name}");
        Ok(())
    }
}

fn data_of(secret: &Secret) -> Data {
    let entries = secret.data.iter().flatten();
    entries.map(|(key, value)| (key.clone(), String::from_utf8_lossy(&value.0).into())).collect()
}

/// What the API server must trust, to accept this Secret's certificate.
fn authority(secret: &Data) -> Option<String> {
    let pem = ["ca.crt", "tls.crt"].iter().filter_map(|name| secret.get(*name)).find(|pem| !pem.is_empty());
    pem.map(|pem| format!("{}\n", pem.trim()))
}

/// The Secret with the keys that are `wanted`: those that it has stay, and the others are new.
fn master_keys(
    mut secret: Data,
    wanted: &str,
    new_key: impl Fn() -> Result<String, String>,
) -> Result<Data, String> {
    let numbers = secret.insert("numbers".into(), wanted.into()).unwrap_or("1".into());
    let token = secret.get("token");
    if token.is_some() && numbers == wanted {
        return Ok(secret);
    }
    let kept =
        BTreeMap::from_iter(numbers.split(',').zip(token.into_iter().flat_map(|token| keys::of(token))));
    // As when an upgrade leaves out the value that the last one set.
    if token.is_some() && !wanted.split(',').any(|number| kept.contains_key(number)) {
        return Err(format!(
            "masterKeys is [{wanted}], but the keys in use are [{numbers}]. That would end every running job, so keep one of those in the list"
        ));
    }
    let key = |number| kept.get(number).map_or_else(&new_key, |key| Ok((*key).into()));
    let token = wanted.split(',').map(key).collect::<Result<Vec<_>, _>>()?.join(keys::SEPARATOR);
    secret.insert("token".into(), token);
    Ok(secret)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_master_key_stays_until_its_number_is_left_out() {
        let change =
            |secret: &Data, wanted, new: &str| master_keys(secret.clone(), wanted, || Ok(new.into()));
        assert_eq!(change(&Data::new(), "7", "a").unwrap()["token"], "a");
        let first = change(&[("token".into(), "a".into())].into(), "1", "x").unwrap();
        assert_eq!(first["token"], "a");
        let both = change(&first, "2,1", "b").unwrap();
        assert_eq!(both["token"], "b,previous=a");
        assert_eq!(change(&both, "2,1", "x").unwrap(), both);
        let second = change(&both, "2", "x").unwrap();
        assert_eq!(second["token"], "b");
        assert!(change(&second, "1", "x").unwrap_err().contains("the keys in use are [2]"));
    }

    #[test]
    fn the_charts_schema_has_the_options_of_inject() {
        let schema = include_str!("../../../charts/paceline/values.schema.json");
        let schema: Value = serde_json::from_str(schema).unwrap();
        let listed = schema.items("properties.webhook.properties.options.propertyNames.enum");
        let inject = crate::inject::cli::command();
        let options = inject.get_arguments().filter_map(|it| it.get_long()).filter(|it| *it != "filename");
        let (mut listed, mut options) =
            (Vec::from_iter(listed.iter().filter_map(Value::as_str)), Vec::from_iter(options));
        listed.sort();
        options.sort();
        assert_eq!(listed, options);
    }
}
