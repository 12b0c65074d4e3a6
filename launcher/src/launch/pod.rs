//! What the options say of the pods of every target.

use paceline_plan::parse;
use paceline_plan::settings::Reader;
use serde_json::{Value, json};

use super::cli::{
    ANNOTATION, BUCKET, CPU, ENV_FROM_SECRET, LABEL, MEMORY, PULL_SECRET, RESTRICTED, RUN_AS_USER,
    SERVICE_ACCOUNT, SPOT, VOLUME,
};
use super::scheduling::Scheduling;
use crate::inject::cli::{ENV, pair};
use crate::inject::variables;
use crate::manifest::{Object, quantity, security};

const SPOT_LABEL: &str = "cloud.google.com/gke-spot";
const SPOT_GRACE_SECONDS: u32 = 15;

type Pairs = Vec<(String, String)>;

pub(super) struct PodOptions {
    pub cpu: Option<String>,
    pub memory: Option<String>,
    pub env: Pairs,
    labels: Pairs,
    annotations: Pairs,
    claims: Vec<Mount>,
    buckets: Vec<Mount>,
    service_account: Option<String>,
    is_on_spot: bool,
    secrets: Vec<String>,
    pull_secrets: Vec<String>,
    /// Set for pods that are to be restricted.
    user: Option<u32>,
    pub scheduling: Scheduling,
}

struct Mount {
    source: String,
    folder: String,
    is_read_only: bool,
}

fn mount(text: &str, default_folder: &str) -> Option<Mount> {
    let (text, is_read_only) = text.strip_suffix(":ro").map_or((text, false), |rest| (rest, true));
    let (source, folder) = text.split_once(':').unwrap_or((text, default_folder));
    let is_sound = !source.is_empty() && folder.starts_with('/') && !folder.contains(':');
    is_sound.then(|| Mount { source: source.into(), folder: folder.into(), is_read_only })
}

impl PodOptions {
    pub(super) fn read(reader: &mut Reader) -> Self {
        let claim = |text: &str| {
            mount(text, "").ok_or_else(|| "expected CLAIM:/FOLDER, with :ro after it if read-only".into())
        };
        let bucket = |text: &str| match mount(text.strip_prefix("gs://").unwrap_or(text), "/data") {
            Some(bucket) if !bucket.folder.starts_with("//") => Ok(bucket),
            _ => Err("expected a Cloud Storage bucket, as in my-data or gs://my-data/prefix:/data:ro".into()),
        };
        let options = Self {
            cpu: reader.get(CPU, quantity::cpu),
            memory: reader.get(MEMORY, quantity::bytes),
            env: reader.each(ENV, pair),
            labels: reader.each(LABEL, pair),
            annotations: reader.each(ANNOTATION, pair),
            claims: reader.each(VOLUME, claim),
            buckets: reader.each(BUCKET, bucket),
            service_account: reader.get(SERVICE_ACCOUNT, parse::text),
            is_on_spot: reader.value(SPOT, parse::switch),
            secrets: reader.each(ENV_FROM_SECRET, parse::text),
            pull_secrets: reader.each(PULL_SECRET, parse::text),
            user: reader
                .get(RUN_AS_USER, parse::number(1..=i32::MAX as u32))
                .or(reader.value(RESTRICTED, parse::switch).then_some(security::NOBODY)),
            scheduling: Scheduling::read(reader),
        };
        let mut folders: Vec<_> =
            options.claims.iter().chain(&options.buckets).map(|mount| &mount.folder).collect();
        while let Some(folder) = folders.pop() {
            if folders.contains(&folder) {
                reader.mistake(format!("two volumes or buckets are mounted at {folder}"));
            }
        }
        options
    }

    pub(super) fn notes(&self) -> Option<String> {
        (!self.buckets.is_empty() && self.service_account.is_none()).then(|| {
            "note: with no --service-account, it is the namespace's default one that needs access to the bucket".into()
        })
    }

    /// Gives an object or a pod template the user's labels and annotations.
    pub(super) fn mark(&self, object: &mut Value) {
        for (path, pairs) in [("metadata.labels", &self.labels), ("metadata.annotations", &self.annotations)]
        {
            pairs.iter().for_each(|(key, value)| *object.slot(path).entry(key) = value.clone().into());
        }
    }

    /// A pod template that has no container yet, and the container for it.
    pub(super) fn start(&self, name: &str, image: &str) -> (Value, Value) {
        let (mut template, mut container) = (json!({"metadata": {}}), json!({"name": name, "image": image}));
        self.mark(&mut template);
        self.env.iter().for_each(|(name, value)| {
            container.put("env", variables::literal(name, variables::escape(value)))
        });
        self.secrets
            .iter()
            .for_each(|name| container.include("envFrom", json!({"secretRef": {"name": name}})));
        self.pull_secrets
            .iter()
            .for_each(|name| template.include("spec.imagePullSecrets", json!({"name": name})));
        self.scheduling.apply_to_pods(&mut template);
        if let Some(user) = self.user {
            security::restrict(template.slot("spec"), &mut container, user);
        }
        // The image has no entry for that user, and PyTorch asks for a name and a folder for its caches.
        if self.user == Some(security::NOBODY) {
            [("USER", "nobody"), ("HOME", "/tmp")]
                .iter()
                .for_each(|(name, value)| variables::offer(&mut container, name, value));
        }
        if let Some(account) = &self.service_account {
            template.set("spec.serviceAccountName", &**account);
        }
        let mut mount = |name: String, mount: &Mount, kind: &str, source: Value| {
            container.include(
                "volumeMounts",
                json!({"name": name, "mountPath": mount.folder, "readOnly": mount.is_read_only}),
            );
            template.put("spec.volumes", json!({"name": name, kind: source}));
        };
        for claim in &self.claims {
            // A pod that lists one claim twice never starts.
            let first = self.claims.iter().position(|other| other.source == claim.source).unwrap_or(0);
            mount(
                format!("claim-{first}"),
                claim,
                "persistentVolumeClaim",
                json!({"claimName": claim.source}),
            );
        }
        for (index, bucket) in self.buckets.iter().enumerate() {
            mount(format!("bucket-{index}"), bucket, "csi", fuse_volume(bucket));
        }
        if !self.buckets.is_empty() {
            *template.slot("metadata.annotations").entry("gke-gcsfuse/volumes") = "true".into();
        }
        (template, container)
    }

    /// For the pods that compute. Limits equal requests, as on Autopilot.
    pub(super) fn size(&self, template: &mut Value, container: &mut Value, memory: Option<&str>) {
        for (resource, amount) in [("cpu", self.cpu.as_deref()), ("memory", memory)] {
            for side in amount.iter().flat_map(|_| ["requests", "limits"]) {
                container.set(&format!("resources.{side}.{resource}"), amount);
            }
        }
        if self.is_on_spot {
            *template.slot("spec.nodeSelector").entry(SPOT_LABEL) = "true".into();
            let toleration =
                json!({"key": SPOT_LABEL, "operator": "Equal", "value": "true", "effect": "NoSchedule"});
            template.include("spec.tolerations", toleration);
            template.set("spec.terminationGracePeriodSeconds", SPOT_GRACE_SECONDS);
        }
    }
}

/// A restart must see what other pods have saved. Left alone, gcsfuse caches metadata for 60 s, and on large machines
/// for ever. A read-only mount has no checkpoints of this job, and its data is read faster with the cache.
const FUSE_UNCACHED: [&str; 2] = ["metadata-cache:ttl-secs:0", "metadata-cache:negative-ttl-secs:0"];

fn fuse_volume(bucket: &Mount) -> Value {
    let (name, prefix) = bucket.source.split_once('/').unwrap_or((&bucket.source, ""));
    let only_dir =
        Some(prefix.trim_matches('/')).filter(|it| !it.is_empty()).map(|it| format!("only-dir={it}"));
    let uncached = FUSE_UNCACHED.into_iter().filter(|_| !bucket.is_read_only);
    let options =
        Vec::from_iter(["implicit-dirs"].into_iter().chain(uncached).chain(only_dir.as_deref())).join(",");
    json!({
        "driver": "gcsfuse.csi.storage.gke.io",
        "readOnly": bucket.is_read_only,
        "volumeAttributes": {"bucketName": name, "mountOptions": options},
    })
}
