//! `agent install DIR`: how an init container hands the agent to an image that does not have it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

const NAME: &str = "agent";

pub(crate) fn install(folder: &Path) -> Result<(), String> {
    copy_self(folder).map_err(|error| format!("cannot install the agent in {}: {error}", folder.display()))
}

/// Renamed into place, so that a copy that is already running there is not disturbed.
fn copy_self(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut copy = tempfile::NamedTempFile::new_in(folder)?;
    io::copy(&mut fs::File::open(std::env::current_exe()?)?, &mut copy)?;
    // The training container may run as any other user.
    copy.as_file().set_permissions(Permissions::from_mode(0o755))?;
    Ok(copy.into_temp_path().persist(folder.join(NAME))?)
}
