//! The volumes that a pod gains: one that hands the agent over, /dev/shm, and room for what is fetched.

use std::path::{Path, PathBuf};

use paceline_agent::Preview;
use paceline_plan::parse;
use serde_json::{Value, json};

use super::{Injection, command, script, variables};
use crate::manifest::Object;

/// Of the init container and of its volume.
pub(super) const OURS: &str = "paceline";
pub(super) const FOLDER: &str = "/paceline";
/// Less than any Python that trains needs for itself.
const KEPT_FROM_SHM: u64 = 128 << 20;
const STAGE_DIR: &str = "/paceline-stage";
/// The image's own PATH is not known here, but these are on nearly every one.
const ON_PATH: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];

/// Each folder that has a volume, and the volume's name.
fn mount_points(container: &Value) -> impl Iterator<Item = (&str, &str)> {
    let mounts = container.items("volumeMounts").iter();
    mounts.map(|mount| (mount.text("mountPath").trim_end_matches('/'), mount.text("name")))
}

pub(super) fn has_agent(container: &Value) -> bool {
    container.text("name") != OURS && mount_points(container).any(|mount| mount == (FOLDER, OURS))
}

pub(super) fn install_agent(
    injection: &Injection,
    template: &mut Value,
    container: &mut Value,
) -> Result<(), String> {
    let installer = template.named("spec.initContainers", OURS);
    let is_taken = installer
        .is_some_and(|old| old.items("args").first().is_none_or(|word| word != "install"))
        || template.named("spec.containers", OURS).is_some()
        || (installer.is_none() && template.named("spec.volumes", OURS).is_some())
        || mount_points(container).any(|(path, volume)| path == FOLDER && volume != OURS);
    if is_taken {
        return Err(format!(
            "the agent needs the name {OURS} for a container and a volume, and the folder {FOLDER}; rename yours"
        ));
    }
    let mut installer = installer.cloned().unwrap_or_else(|| new_installer(template, container));
    installer.set("image", &*injection.options.agent_image);
    template.put("spec.initContainers", installer);
    if template.named("spec.volumes", OURS).is_none() {
        template.put("spec.volumes", json!({"name": OURS, "emptyDir": {}}));
    }
    if mount_points(container).all(|(path, _)| path != FOLDER) {
        container.include("volumeMounts", json!({"name": OURS, "mountPath": FOLDER, "readOnly": true}));
    }
    let _ = ON_PATH.iter().any(|folder| mount_agent_as(container, &format!("{folder}/agent")));
    Ok(())
}

/// False if the path is inside one of the user's volumes, where the mount would leave a file.
pub(super) fn mount_agent_as(container: &mut Value, file: &str) -> bool {
    let is_free = mount_points(container)
        .all(|(path, volume)| volume == OURS || !format!("{file}/").starts_with(&format!("{path}/")));
    if is_free {
        container.include(
            "volumeMounts",
            json!({"name": OURS, "mountPath": file, "subPath": "agent", "readOnly": true}),
        );
    }
    is_free
}

fn new_installer(template: &Value, trainer: &Value) -> Value {
    let mut installer = json!({
        "name": OURS,
        "image": "",
        "args": ["install", FOLDER],
        "volumeMounts": [{"name": OURS, "mountPath": FOLDER}],
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
            "runAsNonRoot": template.at("spec.securityContext.runAsUser") != 0,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    // Without these the pod would lose its Guaranteed class, or break a quota. They add nothing to what
    // it reserves. An init container may have no accelerator.
    for path in ["requests.cpu", "requests.memory", "limits.cpu", "limits.memory"]
        .map(|path| format!("resources.{path}"))
    {
        if !trainer.at(&path).is_null() {
            installer.set(&path, trainer.at(&path).clone());
        }
    }
    installer
}

/// The default of 64 MiB is too small for a DataLoader or for DGL.
pub(super) fn give_shared_memory(template: &mut Value, container: &mut Value) {
    if mount_points(container).all(|(path, _)| path != "/dev/shm") && template.at("spec.hostIPC") != true {
        let mut volume = json!({"name": "paceline-shm", "emptyDir": {"medium": "Memory"}});
        // A write that fails can be named. One that takes the last of the memory kills the agent too.
        if let Ok(limit) = parse::size(container.text("resources.limits.memory")) {
            volume.set(
                "emptyDir.sizeLimit",
                format!("{}Mi", ((limit - (limit / 4).min(KEPT_FROM_SHM)) >> 20).max(1)),
            );
        }
        template.put("spec.volumes", volume);
        container.include("volumeMounts", json!({"name": "paceline-shm", "mountPath": "/dev/shm"}));
    }
}

/// Whether the volume that the folder is on is read-only, if it is on one.
fn volume_is_read_only(container: &Value, folder: &Path) -> Option<bool> {
    let above =
        container.items("volumeMounts").iter().filter(|mount| folder.starts_with(mount.text("mountPath")));
    above.max_by_key(|mount| mount.text("mountPath").len()).map(|mount| mount.at("readOnly") == true)
}

/// On a volume, what was fetched outlives the container, and needs no writable image.
pub(super) fn give_room_to_stage(
    injection: &mut Injection,
    template: &mut Value,
    container: &mut Value,
    agent: &Preview,
) {
    let mut mount = |container: &mut Value, folder: &Path| {
        if folder.is_absolute() && volume_is_read_only(container, folder) != Some(false) {
            let mut names = (0..).map(|number| format!("paceline-stage-{number}"));
            let name = names.find(|name| template.named("spec.volumes", name).is_none());
            template.put("spec.volumes", json!({"name": name, "emptyDir": {}}));
            container.include("volumeMounts", json!({"name": name, "mountPath": folder}));
        }
    };
    if agent.fetches_partition || !agent.staged.is_empty() {
        variables::offer(container, "PACELINE_STAGE_DIR", STAGE_DIR);
    }
    if let Some(folder) = variables::value(container, "PACELINE_STAGE_DIR").map(PathBuf::from) {
        mount(container, &folder);
    }
    for folder in &agent.staged {
        let folder = &Path::new(container.text("workingDir")).join(folder);
        let volume = volume_is_read_only(container, folder);
        // Otherwise a volume could hide what the image has there.
        if volume.unwrap_or(container.at("securityContext.readOnlyRootFilesystem") == true) {
            if folder.is_relative() {
                injection.warn(format!(
                    "its root is read-only, so give --stage a whole path in place of {}",
                    folder.display()
                ));
            }
            mount(container, folder);
        } else if volume.is_none() {
            injection.note(format!(
                "{} is on no volume, so a restarted container fetches it again; a folder under {STAGE_DIR} is kept",
                folder.display()
            ));
        }
    }
}

/// Autopilot gives a container 1 GiB of disk unless it asks, and evicts it beyond that.
pub(super) fn ask_for_storage(
    injection: &mut Injection,
    template: &Value,
    container: &mut Value,
    agent: &Preview,
) {
    const REQUEST: &str = "resources.requests.ephemeral-storage";
    const LIMIT: &str = "resources.limits.ephemeral-storage";
    let fills_the_disk = agent.fetches_partition
        || !agent.staged.is_empty()
        || template.named("spec.volumes", "paceline-checkpoints").is_some();
    if let Some(given) = &injection.options.ephemeral_storage {
        container.set(REQUEST, &**given);
        if !container.at(LIMIT).is_null() {
            container.set(LIMIT, &**given);
        }
    } else if fills_the_disk && container.at(REQUEST).is_null() && container.at(LIMIT).is_null() {
        // Autopilot allows most pods 10 GiB in all, of which the FUSE sidecar takes 5, and any other container 1.
        let has_fuse = template.lookup("metadata.annotations", "gke-gcsfuse/volumes") == Some("true");
        let others = template.items("spec.containers").len().saturating_sub(1) + if has_fuse { 5 } else { 0 };
        let amount = format!("{}Gi", 10usize.saturating_sub(others).max(1));
        injection.note(format!(
            "it asks for {amount} of disk for what it fetches or saves; --ephemeral-storage changes that"
        ));
        container.set(REQUEST, amount);
    }
}

/// On a volume, checkpoints outlive the container.
pub(super) fn give_room_to_save(
    injection: &mut Injection,
    template: &mut Value,
    container: &mut Value,
    folder: &Path,
) {
    let folder = &Path::new(container.text("workingDir")).join(folder);
    if volume_is_read_only(container, folder) == Some(false) {
        return;
    }
    let words = command::words(container).unwrap_or_default();
    let has_code = Path::new(container.text("workingDir")).starts_with(folder)
        || script::named_in(&words).any(|it| Path::new(it).starts_with(folder));
    // A volume would hide what the image has there.
    if folder.is_relative() || has_code {
        injection.note(format!(
            "{} is on no volume, so a restarted container loses it; give --checkpoint-dir a whole path of its own",
            folder.display()
        ));
    } else {
        template.put("spec.volumes", json!({"name": "paceline-checkpoints", "emptyDir": {}}));
        container.edit_list("volumeMounts", |mounts| {
            mounts.retain(|mount| mount.text("name") != "paceline-checkpoints")
        });
        container.include("volumeMounts", json!({"name": "paceline-checkpoints", "mountPath": folder}));
    }
}
