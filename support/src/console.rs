//! Output that does not panic on a closed pipe.

use std::io::{self, Write};
use std::process::ExitCode;

/// Prints a command's result.
pub fn print(text: &str) -> ExitCode {
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            fail(1, &format!("cannot write the output: {error}"))
        }
        _ => ExitCode::SUCCESS,
    }
}

pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn fail(code: u8, text: &str) -> ExitCode {
    note(&format!("error: {text}"));
    ExitCode::from(code)
}

/// Runs a future on this thread. One thread is enough, and costs the trainers least.
pub fn block_on(work: impl Future<Output = ExitCode>) -> ExitCode {
    match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => {
            let code = tokio::task::LocalSet::new().block_on(&runtime, work);
            // A stuck name lookup or file system must not hold up the exit.
            runtime.shutdown_background();
            code
        }
        Err(error) => fail(1, &format!("cannot start: {error}")),
    }
}

/// As [`block_on`], for work whose error is printed and exits with `code`.
pub fn try_block_on(code: u8, work: impl Future<Output = Result<ExitCode, String>>) -> ExitCode {
    block_on(async { work.await.unwrap_or_else(|error| fail(code, &error)) })
}
