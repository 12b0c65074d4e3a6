//! Writes this machine's variables, for processes that something else starts.

use std::path::Path;
use std::{fs, io};

use paceline_plan::export::Export;
use paceline_plan::process::Plan;

/// Removes the variables of an earlier pod, so that whoever waits for the file waits for ours.
pub(crate) fn begin(export: &Export) -> io::Result<()> {
    fs::create_dir_all(&export.folder)?;
    match export.file().map(fs::remove_file) {
        Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// Writes the files, the variables' own last, and gives the text to print.
pub(crate) fn write(export: &Export, plan: &Plan) -> io::Result<String> {
    let text = export.render(plan);
    plan.files.iter().try_for_each(|(path, text)| write_whole(path, text))?;
    if let Some(file) = export.file() {
        write_whole(&file, &text)?;
    }
    Ok(text)
}

/// A reader sees all of it or none.
fn write_whole(path: &Path, text: &str) -> io::Result<()> {
    let partial = path.with_extension(format!("{:x}.partial", fastrand::u64(..)));
    fs::write(&partial, text)?;
    fs::rename(partial, path)
}
