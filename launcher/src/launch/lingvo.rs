//! The commands that `--model` stands for.

pub(super) const DEFAULT_TPU: &str = "v3-8";
pub(super) const DEFAULT_DECODER_RAM: &str = "24G";
pub(super) const DEFAULT_BASE_IMAGE: &str = "tensorflow:lingvo_lib";
pub(super) const WORKDIR: &str = "/tmp/lingvo";

pub(super) struct Lingvo {
    pub model: String,
    pub logdir: String,
}

impl Lingvo {
    fn command(&self, own: impl IntoIterator<Item = String>) -> Vec<String> {
        let fixed = ["/usr/bin/python3", "-m", "lingvo.trainer", "--mode=sync", "--alsologtostderr"]
            .map(String::from);
        let named = [format!("--model={}", self.model), format!("--logdir={}", self.logdir)];
        fixed.into_iter().chain(named).chain(own).collect()
    }

    pub(super) fn trainer(&self, has_tpu_node: bool) -> Vec<String> {
        self.command(has_tpu_node.then(|| "--tpu=$(KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS)".into()))
    }

    pub(super) fn decoder(&self, split: &str, gpus: u32) -> Vec<String> {
        self.command([
            format!("--job=decoder_{split}"),
            format!("--decoder_gpus={gpus}"),
            "--decoder_replicas=1".into(),
            format!("--cluster_spec=decoder_{split}=localhost:0"),
        ])
    }
}
