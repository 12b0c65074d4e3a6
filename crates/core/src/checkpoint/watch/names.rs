//! What a file's name suggests. It only ever makes the watch keep more, or undo less.

/// A script writes its settings in these, so at first they are taken for no checkpoint.
const SETTINGS: [&str; 6] = [".yaml", ".yml", ".toml", ".py", ".md", ".sh"];
/// Words in the names of files that a script writes for people, and does not resume from.
const REPORTS: [&str; 14] = [
    "best",
    "top",
    "metric",
    "metrics",
    "result",
    "results",
    "eval",
    "scores",
    "report",
    "summary",
    "predictions",
    "png",
    "jpg",
    "wav",
];
const STATES: [&str; 5] = ["model", "state", "weights", "checkpoint", "ckpt"];
const STEPS: [&str; 10] =
    ["step", "steps", "epoch", "iter", "iteration", "round", "ckpt", "checkpoint", "snapshot", "save"];
const SHARES: [&str; 17] = [
    "shard",
    "part",
    "of",
    "rank",
    "process",
    "proc",
    "worker",
    "host",
    "chunk",
    "split",
    "layer",
    "fold",
    "seed",
    "trial",
    "exp",
    "experiment",
    "run",
];

/// What a number in a name counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Count {
    /// A later one supersedes an earlier.
    Steps,
    /// Such as shards or folds, which are all wanted.
    Shares,
    Unknown,
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = String> {
    text.split(|it: char| !it.is_alphabetic()).filter(|it| !it.is_empty()).map(str::to_lowercase)
}

fn has_word(text: &str, among: &[&str]) -> bool {
    words(text).any(|it| among.contains(&&*it))
}

pub(super) fn file_name(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// For each `#` of a component's series. Orbax names a folder by its step alone.
pub(super) fn counts(series: &str) -> Vec<Count> {
    let texts = Vec::from_iter(series.split('#'));
    let count = |around: &[&str]| match *around {
        [_, after] if words(after).next().is_some_and(|it| it == "of") => Count::Shares,
        [before, after] => match words(before).next_back() {
            Some(word) if SHARES.contains(&&*word) => Count::Shares,
            Some(word) if STEPS.contains(&&*word) => Count::Steps,
            None if before.is_empty() && after.is_empty() => Count::Steps,
            _ => Count::Unknown,
        },
        _ => Count::Unknown,
    };
    texts.windows(2).map(count).collect()
}

pub(super) fn are_settings(name: &str) -> bool {
    SETTINGS.iter().any(|it| name.ends_with(it))
}

/// Text, or an empty folder.
pub(super) fn is_a_note(name: &str) -> bool {
    are_settings(name) || ["/", ".json", ".txt"].iter().any(|it| name.ends_with(it))
}

/// A save is whole without such a file, however often it has had one.
pub(super) fn is_optional(name: &str) -> bool {
    are_settings(name) || has_word(name, &["best"]) || has_word(file_name(name), &REPORTS)
}

pub(super) fn may_be_a_log(name: &str) -> bool {
    let own = file_name(name);
    has_word(own, &["log", "logs"]) || (own.ends_with(".txt") && !has_word(own, &STATES))
}
