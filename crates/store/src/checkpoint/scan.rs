//! What dead processes of ours have left in the script's folders.

use std::path::{Path, PathBuf};

use paceline_core::checkpoint::{Disk, Entry, Journal, OURS, Outcome, Save, Write};
use paceline_model::checkpoint::SaveId;

use super::files::Files;
use super::journal;

/// Takes in what the calls of this run's earlier attempts have left there. Their journal may be lost with its machine.
///
/// Gives a leftover of another run, which may still be at work.
pub(super) fn leftovers(journal: &mut Journal, folder: &Path, before: SaveId) -> Option<PathBuf> {
    let (disk, mut anothers) = (Files::default(), None);
    let names = disk.names(folder);
    for name in &names {
        let Some((id, rest)) = name.strip_prefix(OURS).and_then(|it| it.strip_prefix('-')?.split_once('_'))
        else {
            continue;
        };
        let (Ok(id), Some((kind, rest))) = (id.parse::<SaveId>(), rest.split_once('_')) else { continue };
        if id.run != before.run {
            anothers = Some(folder.join(name));
            note_anothers_pair(journal, folder, name, rest, &names);
        }
        if id.run != before.run || id >= before {
            continue;
        }
        let (path, known) =
            (folder.join(name), journal.saves.get(&id).map(|it| it.writes.clone()).unwrap_or_default());
        let mut writes = Vec::new();
        let save = journal.saves.entry(id).or_default();
        match (kind, kind.parse::<usize>()) {
            ("begun", _) => {
                let text = disk.read(&path, 0, journal::LINE_BYTES);
                let mut lines = text.split(|it| *it == b'\n');
                if let Some((_, rank)) = lines.next().and_then(journal::header)
                    && let Some(Ok(Entry::Begins { step, write, .. })) =
                        lines.next().map(serde_json::from_slice)
                    && write.path == folder
                {
                    save.step = save.step.max(step);
                    writes.push(Write { rank, ..*write });
                }
                save.notes.insert(path);
            }
            (_, Ok(made)) => {
                let Some((stepped_at, since, step, rank, target)) = of_a_draft(rest) else { continue };
                let write = |name: &str| {
                    let path = folder.join(name);
                    // Only a numbered name is sure to have been new.
                    let was = (!name.contains(|it: char| it.is_ascii_digit())).then_some(0);
                    Write {
                        rank,
                        call: u64::MAX,
                        was,
                        date: disk.date(&path),
                        path,
                        made,
                        ..Write::default()
                    }
                };
                let is_of_the_save =
                    |it: &Write| since > 0 && it.date >= Some(since) && it.path != folder.join(&target);
                let whole = names.iter().filter(|it| !it.starts_with(OURS)).map(|it| write(it));
                let whole = whole.filter(|it| is_of_the_save(it) && journal.is_loaded_since(id, &it.path));
                writes.extend(whole.map(|it| Write { outcome: Outcome::Returned, ..it }));
                writes.push(Write {
                    draft: Some(name.clone()),
                    was: disk.date(&folder.join(&target)),
                    date: None,
                    stepped_at,
                    ..write(&target)
                });
                let at = disk.date(&path).unwrap_or(0) / 1_000_000;
                journal
                    .saves
                    .entry(id)
                    .and_modify(|it| (it.step, it.at) = (it.step.max(step), it.at.max(at)));
            }
            _ => _ = save.held.insert(folder.join(rest), path),
        }
        writes.retain(|it| !known.iter().any(|own| (own.rank, &own.path) == (it.rank, &it.path)));
        journal.saves.entry(id).and_modify(|save| {
            save.is_settled &= writes.is_empty();
            save.writes.extend(writes);
        });
    }
    anothers
}

/// If the script has loaded a file of another run's save, and one that the save's draft was yet to replace.
///
/// That save gets the least id, and is only for the review: no file of another run is moved.
fn note_anothers_pair(journal: &mut Journal, folder: &Path, draft: &str, facts: &str, names: &[String]) {
    let (disk, id) = (Files::default(), SaveId::default());
    let Some((stepped_at, since, step, _, target)) = of_a_draft(facts) else { return };
    let write = |name: &str| Write { path: folder.join(name), was: Some(0), ..Write::default() };
    let is_of_the_save = |it: &Write| {
        since > 0
            && (Some(since)..=disk.date(&folder.join(draft))).contains(&disk.date(&it.path))
            && journal.is_loaded_since(id, &it.path)
    };
    let whole =
        names.iter().map(|it| Write { outcome: Outcome::Returned, ..write(it) }).filter(is_of_the_save);
    let (was, at) =
        (disk.date(&folder.join(&target)), disk.date(&folder.join(draft)).unwrap_or(0) / 1_000_000);
    let writes = Vec::from_iter(whole.chain([Write { was, stepped_at, ..write(&target) }]));
    if was < Some(since.max(stepped_at)) && journal.is_loaded_since(id, &folder.join(&target)) {
        journal.saves.insert(id, Save { step, at, writes, is_settled: true, ..Save::default() });
    }
}

/// The dates of the step before and of its save's first file, its step, its rank and the name that it was to get. See drafts.py.
fn of_a_draft(name: &str) -> Option<(u64, u64, u64, u32, String)> {
    let (facts, stem) = name.strip_suffix(".part")?.split_once('\\')?;
    let [stepped_at, since, step, rank, _, ending] = *Vec::from_iter(facts.splitn(6, '_')) else {
        return None;
    };
    let target = ending.strip_prefix('=').map_or_else(|| [stem, ending].concat(), Into::into);
    Some((stepped_at.parse().ok()?, since.parse().ok()?, step.parse().ok()?, rank.parse().ok()?, target))
}
