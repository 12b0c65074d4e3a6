//! Which cluster and namespace the user means.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};
use paceline_model::text;
use paceline_plan::settings::{Reader, Sourced};
use paceline_plan::{parse, settings};

settings!(pub(crate) SETTINGS {
    NAMESPACE: "namespace" "NAME", "The namespace [default: the context's]";
    CONTEXT: "context" "TEXT", "The context of that name, or the only one that has this in its name [default: the current one]";
    KUBECONFIG: "kubeconfig" "FILE", "[default: KUBECONFIG, else ~/.kube/config, else the pod's own account]";
});

#[derive(Clone)]
pub(crate) struct Destination {
    pub namespace: Option<String>,
    wanted: Option<Sourced<String>>,
    /// None at all means the cluster that we run in.
    files: Vec<PathBuf>,
    is_in_a_pod: bool,
}

impl Destination {
    pub(crate) fn read(reader: &mut Reader) -> Self {
        let env = reader.env();
        let listed =
            reader.get(KUBECONFIG, parse::text).or(env.get("KUBECONFIG").map(Into::into)).map(OsString::from);
        let at_home =
            env.raw("HOME").map(|home| Path::new(home).join(".kube/config")).filter(|file| file.exists());
        let mut files: Vec<_> = listed.iter().flat_map(std::env::split_paths).collect();
        // Like kubectl, it passes over a list's missing files.
        if files.iter().any(|file| file.exists()) {
            files.retain(|file| file.exists());
        }
        files.extend(at_home.filter(|_| listed.is_none()));
        Self {
            namespace: reader.get(NAMESPACE, namespace),
            wanted: reader.sourced(CONTEXT, parse::text),
            files,
            is_in_a_pod: env.get("KUBERNETES_SERVICE_HOST").is_some(),
        }
    }

    /// For one target. An empty `cell` is gke_launch's way to say none.
    pub(crate) fn narrowed(&self, cell: Option<Sourced<String>>) -> Self {
        Self { wanted: cell.filter(|cell| !cell.value.is_empty()).or(self.wanted.clone()), ..self.clone() }
    }

    /// Whether there is any cluster to talk to.
    pub(crate) fn is_known(&self) -> bool {
        !self.files.is_empty() || self.is_in_a_pod
    }

    fn kubeconfig(&self) -> Result<Kubeconfig, String> {
        self.files.iter().try_fold(Kubeconfig::default(), |merged, file| {
            let read = Kubeconfig::read_from(file).and_then(|next| merged.merge(next));
            read.map_err(|error| {
                format!("cannot read the kubeconfig {}: {}", file.display(), text::explain(&error))
            })
        })
    }

    /// `None` for the cluster that we run in.
    pub(crate) fn context(&self) -> Result<Option<String>, String> {
        if self.files.is_empty() {
            let own = (self.is_in_a_pod && self.wanted.is_none()).then_some(None);
            return own.ok_or_else(|| "there is no kubeconfig: set KUBECONFIG or --kubeconfig".into());
        }
        let kubeconfig = self.kubeconfig()?;
        let names: Vec<_> = kubeconfig.contexts.iter().map(|context| context.name.as_str()).collect();
        match (&self.wanted, kubeconfig.current_context.as_deref().filter(|name| !name.is_empty())) {
            (Some(wanted), _) => choose(&names, wanted).map(Some),
            (None, Some(current)) => Ok(Some(current.into())),
            (None, None) => Err(format!(
                "the kubeconfig has no current context; give --context, one of:{}",
                listed(&names)
            )),
        }
    }

    /// The context, if the user chose one and there is a kubeconfig to look it up in.
    pub(crate) fn chosen_context(&self) -> Result<Option<String>, String> {
        if self.wanted.is_some() && self.files.iter().any(|file| file.exists()) {
            self.context()
        } else {
            Ok(None)
        }
    }

    /// With its name for the user.
    pub(super) async fn config(&self) -> Result<(String, Config), String> {
        let Some(context) = self.context()? else {
            let config = Config::incluster()
                .map_err(|error| format!("cannot use this pod's account: {}", text::explain(&error)));
            return Ok(("this cluster".into(), config?));
        };
        let options = KubeConfigOptions { context: Some(context.clone()), ..KubeConfigOptions::default() };
        let config = Config::from_custom_kubeconfig(self.kubeconfig()?, &options).await;
        let config =
            config.map_err(|error| format!("cannot use the context {context}: {}", text::explain(&error)))?;
        Ok((format!("context {context}"), config))
    }
}

pub(super) fn namespace(name: &str) -> Result<String, String> {
    let is_name =
        !name.is_empty() && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    is_name.then(|| name.to_owned()).ok_or_else(|| "expected lower-case letters, digits and dashes".into())
}

fn listed(names: &[&str]) -> String {
    names.iter().map(|name| format!("\n  {name}")).collect()
}

fn choose(names: &[&str], Sourced { value, origin }: &Sourced<String>) -> Result<String, String> {
    let matching: Vec<_> = names.iter().copied().filter(|name| name.contains(value)).collect();
    match matching.as_slice() {
        all if all.contains(&&**value) => Ok(value.clone()),
        [only] => Ok((*only).into()),
        [] => Err(format!("{origin} {value} matches no context; there are:{}", listed(names))),
        several => Err(format!("{origin} {value} matches several contexts:{}", listed(several))),
    }
}
