//! Whether the claim for the history can be bound. A coordinator that waited for it would leave every job without one.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";
const ALTERNATIVES: &str =
    "set history.storageClass or history.existingClaim, or keep no history with history.volume=false";

pub(super) struct Claim {
    pub name: String,
    pub class: Option<String>,
    /// Otherwise the chart is about to make it.
    pub is_the_users: bool,
}

/// Why it cannot, if so.
pub(super) async fn obstacle(
    client: &Client,
    namespace: &str,
    claim: &Claim,
) -> kube::Result<Option<String>> {
    let Claim { name, class, is_the_users } = claim;
    let made = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace).get_opt(name).await?;
    match made.as_ref().map(|it| it.status.as_ref().and_then(|status| status.phase.as_deref())) {
        Some(Some("Bound")) => return Ok(None),
        Some(Some("Lost")) => {
            return Ok(Some(format!("the claim {name} has lost its volume; delete it, or {ALTERNATIVES}")));
        }
        None if *is_the_users => {
            return Ok(Some(format!("history.existingClaim is {name}, but there is no such claim")));
        }
        _ => {}
    }
    let class = made.and_then(|it| it.spec?.storage_class_name).or(class.clone());
    let classes = Api::<StorageClass>::all(client.clone()).list(&ListParams::default()).await?;
    let is_wanted = |it: &StorageClass| match &class {
        Some(class) => it.name_any() == *class,
        None => it.annotations().get(DEFAULT_CLASS).is_some_and(|it| it == "true"),
    };
    if classes.iter().any(is_wanted) {
        return Ok(None);
    }
    let is_free = |it: &PersistentVolume| {
        it.spec.as_ref().is_some_and(|spec| {
            let is_ours = spec
                .claim_ref
                .as_ref()
                .map(|it| (it.namespace.as_deref(), it.name.as_ref()) == (Some(namespace), Some(name)));
            is_ours.unwrap_or(
                spec.storage_class_name.as_deref().unwrap_or_default()
                    == class.as_deref().unwrap_or_default(),
            )
        })
    };
    let volumes = Api::<PersistentVolume>::all(client.clone()).list(&ListParams::default()).await?;
    let lacking =
        class.as_ref().map_or("default StorageClass".into(), |class| format!("StorageClass {class}"));
    Ok((!volumes.iter().any(is_free))
        .then(|| format!("the cluster has no {lacking}, and no free volume for the history; {ALTERNATIVES}")))
}
