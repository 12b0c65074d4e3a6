//! What can be told from a Python command line.

use std::ffi::OsString;
use std::path::Path;

/// Programs and modules that start ranks of their own.
pub(crate) const LAUNCHERS: &[&str] =
    &["torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed"];

pub(crate) fn program(command: &[OsString]) -> &str {
    command.first().and_then(|program| Path::new(program).file_name()?.to_str()).unwrap_or_default()
}

/// The interpreter's one-letter switches, and where the script's own arguments begin.
fn read(command: &[OsString]) -> Option<(String, usize)> {
    let version = program(command).strip_prefix("python")?;
    if !version.is_empty() && !version.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    let (mut switches, mut next) = (String::new(), 1);
    while let Some(argument) = command.get(next).map(|argument| argument.to_string_lossy()) {
        next += 1;
        let Some(letters) = argument.strip_prefix('-').filter(|letters| !letters.is_empty()) else {
            break;
        };
        if letters.starts_with('-') {
            next += usize::from(letters == "-check-hash-based-pycs");
            continue;
        }
        let valued = letters.char_indices().find(|(_, letter)| "cmWX".contains(*letter));
        switches.extend(letters.chars().take_while(|letter| !"cmWX".contains(*letter)));
        if let Some((at, letter)) = valued {
            // Such an option takes the rest of its word, or else the next word.
            next += usize::from(at + 1 == letters.len());
            if "cm".contains(letter) {
                break;
            }
        }
    }
    Some((switches, next.min(command.len())))
}

/// Where the script's own arguments begin, if the command is Python or a Python script.
pub(crate) fn script_arguments(command: &[OsString]) -> Option<usize> {
    if program(command).ends_with(".py") { Some(1) } else { read(command).map(|(_, arguments)| arguments) }
}

/// Any `uv run` with its options, and the rest. That does nothing but start its command, so it can be parked too.
pub(crate) fn split_at_uv(command: &[OsString]) -> (&[OsString], &[OsString]) {
    let is_uv = program(command) == "uv" && command.get(1).is_some_and(|word| word == "run");
    let begins_command = |at: &usize| {
        let (before, rest) = command.split_at(*at);
        let is_value = before.last().is_some_and(|word| word == "--python" || word == "-p");
        !is_value && (script_arguments(rest).is_some() || LAUNCHERS.contains(&program(rest)))
    };
    command.split_at((2..command.len()).find(begins_command).filter(|_| is_uv).unwrap_or(0))
}

pub fn is_behind_uv(command: &[OsString]) -> bool {
    !split_at_uv(command).0.is_empty()
}

/// The command's interpreter with an empty script, if the command names one.
pub fn doing_nothing(command: &[OsString]) -> Option<Vec<OsString>> {
    let (uv, own) = split_at_uv(command);
    let python = read(own).and(own.first()).cloned().or((!uv.is_empty()).then(|| "python".into()))?;
    Some([uv, &[python, "-c".into(), "pass".into()]].concat())
}

/// Whether an interpreter can be parked for this command.
pub fn check_warmable(command: &[OsString]) -> Result<(), String> {
    let (_, command) = split_at_uv(command);
    let program = program(command);
    match read(command).and_then(|(switches, _)| switches.chars().find(|switch| "IES".contains(*switch))) {
        Some(switch) => Err(format!("python -{switch} leaves out the hook that parks it")),
        None if script_arguments(command).is_some() => Ok(()),
        None => Err(format!(
            "the command is {program}, and not Python; give it as `python3 SCRIPT` or `python3 -m MODULE`"
        )),
    }
}
