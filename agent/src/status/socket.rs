//! A question to a running agent, over its socket.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::Request;
use crate::state_dir;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) fn has_exited(folder: &Path) -> bool {
    state_dir::connect(folder).is_err()
}

pub(super) fn ask<T: DeserializeOwned>(folder: &Path, request: &Request) -> Result<T, String> {
    let exchange = || -> io::Result<Result<T, String>> {
        let mut stream = state_dir::connect(folder)?;
        stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        writeln!(stream, "{}", serde_json::to_string(request)?)?;
        Ok(serde_json::from_reader(io::BufReader::new(stream))?)
    };
    exchange().map_err(|error| format!("no agent answers in {}: {error}", folder.display()))?
}
