//! A namespace for one test.

use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

/// What the tools need of our environment, to find themselves and to build images.
const PASSED_ON: [&str; 6] = [
    "HOME",
    "BUILDER",
    "STORAGE_DRIVER",
    "BUILDAH_ISOLATION",
    "CONTAINERS_REGISTRIES_CONF",
    "REGISTRY_AUTH_FILE",
];

pub struct Space {
    pub name: String,
    pub scratch: Job,
    pub registry: String,
    pub busybox: String,
    kubeconfig: String,
}

fn setting(name: &str) -> Result<String, String> {
    std::env::var(name).map_err(|_| format!("{name} is not set; run `make test-cluster`"))
}

impl Space {
    pub fn new() -> Result<Self, String> {
        tool("kubectl")?;
        let space = Self {
            name: format!("paceline-test-{:x}", fastrand::u32(..)),
            scratch: Job::new(1),
            registry: setting("PACELINE_TEST_REGISTRY")?,
            busybox: if Self::own_node().is_ok() { "localhost/busybox:test" } else { "busybox:1.37" }.into(),
            kubeconfig: setting("PACELINE_TEST_KUBECONFIG")?,
        };
        space.run(&format!("kubectl create namespace {}", space.name));
        eventually(|| space.try_run("kubectl get serviceaccount/default configmap/kube-root-ca.crt"));
        Ok(space)
    }

    /// For a test that needs this machine's files on the node, or changes what the cluster shares.
    pub fn on_own_node() -> Result<Self, String> {
        Self::own_node().and_then(|_| Self::new())
    }

    fn own_node() -> Result<String, String> {
        setting("PACELINE_TEST_OWN_NODE").map_err(|_| "it needs the cluster of tests/cluster.sh".into())
    }

    /// Whether the controller of these resources runs here. A real one has a webhook.
    pub fn has_controller(&self, resources: &str) -> bool {
        let hooked = "kubectl get validatingwebhookconfigurations -o jsonpath='{..rules[*].resources[*]}'";
        self.run(hooked).split_whitespace().any(|it| it == resources)
    }

    pub fn agent_image(&self) -> String {
        format!("{}/paceline:{}", self.registry, env!("CARGO_PKG_VERSION"))
    }

    /// In `script`, `kubectl` and `paceline` work in this namespace, and `$BUSYBOX` is an image.
    fn shell(&self, script: &str) -> Command {
        let mut command = self.scratch.on_host(0, "bash");
        let prelude = r#"kubectl() { command kubectl -n "$PACELINE_NAMESPACE" "$@"; }"#;
        command
            .args(["-eo", "pipefail", "-c", &format!("{prelude}\n{script}")])
            .envs(PASSED_ON.iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
            .envs(std::env::var_os("BUILDER").map(|builder| ("PACELINE_BUILDER", builder)))
            .env(
                "PATH",
                format!(
                    "{}:{}:{}",
                    repository("target/dist").display(),
                    repository("target/python/helm/bin").display(),
                    std::env::var("PATH").unwrap()
                ),
            )
            .env("KUBECONFIG", &self.kubeconfig)
            .env("KUBECACHEDIR", self.scratch.path("cache"))
            .env("PACELINE_NAMESPACE", &self.name)
            .env("PACELINE_AGENT_IMAGE", self.agent_image())
            .env("BUSYBOX", &self.busybox)
            .env("REPOSITORY", repository(""));
        command
    }

    pub fn start(&self, script: &str) -> Process {
        let mut command = self.shell(script);
        let folder = self.scratch.folder_for(&mut command);
        // The launcher would pass it on to the pods.
        Process::start(command.env_remove("PACELINE_TERMINATION_LOG"), folder)
    }

    pub fn try_run(&self, script: &str) -> Result<String, String> {
        let output = self.shell(script).output().unwrap();
        let [out, errors] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        if output.status.success() { Ok(out) } else { Err(format!("`{script}` failed:\n{out}{errors}")) }
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.try_run(script).unwrap_or_else(|why| panic!("{why}"))
    }

    #[track_caller]
    pub fn wait_for(&self, script: &str, words: &str) -> String {
        eventually(|| {
            self.try_run(script).and_then(|out| {
                if out.contains(words) { Ok(out) } else { Err(format!("{words:?} is not in:\n{out}")) }
            })
        })
    }

    #[track_caller]
    pub fn create(&self, object: &Value) {
        self.scratch.write("object.json", &object.to_string());
        self.run("kubectl create -f object.json");
    }

    #[track_caller]
    pub fn list(&self, what: &str) -> Vec<Value> {
        let list: Value = serde_json::from_str(&self.run(&format!("kubectl get {what} -o json"))).unwrap();
        list["items"].as_array().unwrap().clone()
    }

    /// The name of the Job's pod that runs with this index.
    #[track_caller]
    pub fn pod(&self, index: u32) -> String {
        let which = format!(
            "-l batch.kubernetes.io/job-completion-index={index} --field-selector status.phase=Running"
        );
        self.wait_for(&format!("kubectl get pods {which} -o name"), "pod/").trim().into()
    }

    /// A claim for a folder of the node.
    pub fn claim(&self, name: &str, folder: &str) {
        let (volume, size) = (format!("{}-{name}", self.name), json!({"storage": "1Gi"}));
        let spec = json!({"accessModes": ["ReadWriteMany"], "capacity": size, "hostPath": {"path": folder}, "claimRef": {"name": name, "namespace": self.name}});
        self.create(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": spec}));
        let spec =
            json!({"accessModes": ["ReadWriteMany"], "resources": {"requests": size}, "volumeName": volume});
        self.create(&json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}));
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let story = "kubectl get pods,events; for pod in $(kubectl get pods -o name); do kubectl logs --prefix --tail 40 $pod || :; done";
            let _ = std::io::stderr().write_all(self.try_run(story).unwrap_or_default().as_bytes());
        }
        let _ = self.try_run(&format!("kubectl delete namespace {} --wait=false", self.name));
    }
}
