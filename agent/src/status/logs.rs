//! `agent logs`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Arg, ArgMatches, value_parser};
use paceline_model::{Excerpt, LogQuery, Piece, text};
use paceline_support::console;
use paceline_support::screen::command::switch;

use super::Request;
use super::socket::{ask, has_exited};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) fn args() -> [Arg; 5] {
    let number =
        |name, help| Arg::new(name).long(name).value_name("N").value_parser(value_parser!(u32)).help(help);
    [
        number("rank", "The trainer of this rank, on any machine [default: all of one machine's processes]"),
        switch("service", "The rank is a service's, such as a DGL server's").requires("rank"),
        number("machine", "That machine's processes [default: the rank's machine, else this one]"),
        number("attempt", "That attempt [default: the latest]"),
        switch("follow", "Go on as lines come; without --attempt, through restarts too").short('f'),
    ]
}

pub(super) fn logs(folder: &Path, flags: &ArgMatches) -> Result<ExitCode, String> {
    let [machine, attempt, rank] =
        ["machine", "attempt", "rank"].map(|name| flags.get_one::<u32>(name).copied());
    let mut query =
        LogQuery { machine, attempt, rank, service: flags.get_flag("service"), offsets: Vec::new() };
    let (follows, mut trouble, mut has_begun) = (flags.get_flag("follow"), None, false);
    loop {
        let excerpt =
            ask(folder, &Request::Logs(query.clone())).and_then(|excerpt| checked(excerpt, &query, follows));
        let Excerpt { attempts, pieces, .. } = match excerpt {
            Ok(excerpt) => excerpt,
            Err(_) if has_begun && has_exited(folder) => return Ok(ExitCode::SUCCESS),
            // That machine may be on its way back.
            Err(why) if has_begun && follows => {
                trouble
                    .replace(why.clone())
                    .is_none_or(|said| said != why)
                    .then(|| console::note(&format!("waiting: {why}")));
                std::thread::sleep(FOLLOW_INTERVAL);
                continue;
            }
            Err(why) => return Err(why),
        };
        (has_begun, query.attempt) = (true, query.attempt.or(attempts.last().copied()));
        match pieces.iter().try_for_each(|piece| print(piece, rank.is_none())) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(ExitCode::SUCCESS),
            printed => printed.map_err(|error| format!("cannot write the output: {error}"))?,
        }
        query.offsets = pieces.iter().map(|piece| piece.next).collect();
        match attempts.into_iter().find(|later| attempt.is_none() && Some(*later) > query.attempt) {
            _ if pieces.iter().any(|piece| piece.has_more) => {}
            _ if !follows => return Ok(ExitCode::SUCCESS),
            Some(next) => {
                console::note(&format!("attempt {next} begins"));
                (query.attempt, query.offsets) = (Some(next), Vec::new());
            }
            None => std::thread::sleep(FOLLOW_INTERVAL),
        }
    }
}

/// No pieces is a mistake, unless they may yet come or another attempt has taken their place.
fn checked(excerpt: Excerpt, query: &LogQuery, follows: bool) -> Result<Excerpt, String> {
    let (kept, wanted) = (&excerpt.attempts, query.attempt.or(excerpt.attempts.last().copied()));
    let may_come = wanted.is_none() || wanted > kept.last().copied() || !query.offsets.is_empty();
    match (excerpt.error.clone(), wanted) {
        (Some(why), _) => Err(why),
        _ if !excerpt.pieces.is_empty() || (follows && may_come) => Ok(excerpt),
        (_, Some(attempt)) if kept.contains(&attempt) => {
            Err(format!("that machine had no such rank in attempt {attempt}"))
        }
        (_, Some(attempt)) if !kept.is_empty() => Err(format!(
            "that machine has no logs of attempt {attempt}, only of {}",
            text::numbered("attempt", kept, kept.len())
        )),
        _ => Err("no attempt has started on that machine".into()),
    }
}

fn print(piece: &Piece, is_tagged: bool) -> io::Result<()> {
    let Piece { role, rank, skipped, text, .. } = piece;
    if *skipped > 0 {
        console::note(&format!(
            "{skipped} bytes of {role} rank {rank} are no longer kept here; see --log-size"
        ));
    }
    let tag = if is_tagged { format!("[{role} {rank}] ") } else { String::new() };
    io::stdout()
        .write_all(text.split_inclusive('\n').flat_map(|line| [&*tag, line]).collect::<String>().as_bytes())
}
