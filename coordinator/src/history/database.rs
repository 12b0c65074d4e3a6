//! The history's SQLite file: opening it, writing to it and keeping it within its bounds.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use paceline_model::{RECORD_VERSION, Record, RunState, split_job_name};
use rusqlite::{Connection, OpenFlags, OptionalExtension, TransactionBehavior, params};

/// "Pace", in the file's header.
const APPLICATION_ID: i32 = 0x5061_6365;
pub(super) const DAY: f64 = 24.0 * 3600.0;
/// In one transaction, so that the log beside the file stays small.
const REMOVED_AT_ONCE: u32 = 100;

pub(super) type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

pub(super) struct Database {
    pub connection: Connection,
    /// With its inode. Absent in memory.
    file: Option<(PathBuf, u64)>,
}

pub(super) fn seconds(moment: SystemTime) -> f64 {
    moment.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl Database {
    pub(super) fn open(path: Option<&Path>) -> Outcome<Self> {
        let (mut connection, file) = match path {
            None => (Connection::open_in_memory()?, None),
            Some(path) => {
                // SQLite would let every user read it.
                let made = File::options().append(true).create(true).mode(0o600).open(path)?;
                let inode = made.metadata()?.ino();
                // Closing it later would drop SQLite's own locks.
                drop(made);
                (
                    Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?,
                    Some((path.into(), inode)),
                )
            }
        };
        let read = |sql| connection.query_row(sql, [], |row| row.get::<_, i64>(0));
        let (owner, version) = (read("PRAGMA application_id")?, read("PRAGMA user_version")?);
        let is_new = (owner, version, read("SELECT count(*) FROM sqlite_schema")?) == (0, 0, 0);
        if !is_new && owner != i64::from(APPLICATION_ID) {
            return Err("it is another program's database".into());
        }
        if version > RECORD_VERSION.into() {
            return Err(format!("it has format {version}, which needs a later release").into());
        }
        // The pod's root file system is read-only, so nothing may spill to /tmp.
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 16777216;
             PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY",
        )?;
        if is_new {
            let transaction = connection.transaction()?;
            transaction.execute_batch(include_str!("schema.sql"))?;
            transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
            transaction.pragma_update(None, "user_version", RECORD_VERSION)?;
            transaction.commit()?;
        }
        Ok(Self { connection, file })
    }

    /// SQLite would go on writing to a file that has been removed.
    pub(super) fn is_in_place(&self) -> bool {
        self.file.as_ref().is_none_or(|(path, inode)| fs::metadata(path).is_ok_and(|it| it.ino() == *inode))
    }

    /// All of them or none.
    pub(super) fn write<'a>(&mut self, records: impl IntoIterator<Item = &'a Record>) -> Outcome<()> {
        let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        records.into_iter().try_for_each(|record| put(&transaction, record.clone()))?;
        Ok(transaction.commit()?)
    }

    /// For runs whose agents went while no coordinator was there to see it.
    pub(super) fn give_up_on(&mut self, last_heard_before: SystemTime) -> Outcome<()> {
        let sql = "SELECT brief FROM runs JOIN documents USING (id) WHERE phase = 'running' AND ended_at < ?";
        let briefs: Vec<String> = (self.connection.prepare_cached(sql)?)
            .query_map([seconds(last_heard_before)], |row| row.get(0))?
            .collect::<Result<_, _>>()?;
        let records = briefs.iter().filter_map(|it| serde_json::from_str(it).ok());
        let records = Vec::from_iter(records.map(|it| Record { phase: RunState::Vanished, ..it }));
        if records.is_empty() { Ok(()) } else { self.write(&records) }
    }

    /// Removes some of what is too old or does not fit, and says whether there may be more.
    pub(super) fn prune(&mut self, now: SystemTime, retention: Duration, most_bytes: u64) -> Outcome<bool> {
        let sql = "SELECT (page_count - freelist_count) * page_size \
                   FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        let is_full = self.connection.query_row(sql, [], |row| row.get::<_, f64>(0))? > most_bytes as f64;
        let oldest = seconds(now) - retention.as_secs_f64();
        // However small the limit, the last run stays.
        let sql = "DELETE FROM runs WHERE id IN (
                       SELECT id FROM runs WHERE ended_at < ?1 AND (ended_at < ?2 OR id < (SELECT max(id) FROM runs))
                       ORDER BY ended_at LIMIT ?3)";
        let (before, most) =
            if is_full { (f64::MAX, 1 + REMOVED_AT_ONCE / 10) } else { (oldest, REMOVED_AT_ONCE) };
        let removed = self.connection.prepare_cached(sql)?.execute(params![before, oldest, most])?;
        let sql = "DELETE FROM visits WHERE day < ?";
        self.connection.prepare_cached(sql)?.execute([(oldest / DAY).floor()])?;
        Ok(removed > 0)
    }
}

/// Merges it with what is stored of its run.
fn put(connection: &Connection, record: Record) -> Outcome<()> {
    let run = |sql: &str, values: &[&dyn rusqlite::ToSql]| connection.prepare_cached(sql)?.execute(values);
    let stored: Option<String> = connection
        .prepare_cached("SELECT record FROM runs JOIN documents USING (id) WHERE run = ? AND job = ?")?
        .query_row([&record.run, &record.job], |row| row.get(0))
        .optional()?;
    let stored = stored.and_then(|it| serde_json::from_str::<Record>(&it).ok());
    let visited = stored.as_ref().map_or_else(BTreeSet::new, |it| it.nodes.clone());
    let record = stored.into_iter().fold(record, Record::after);

    let ((namespace, name), ended_at) = (split_job_name(&record.job), seconds(record.ended_at));
    let [all, running] =
        [record.time.total(), record.time.running].map(|it| it.as_secs_f64() * f64::from(record.size));
    let nodes = record.nodes.len() as u32;
    let id: i64 = connection
        .prepare_cached(
            "INSERT INTO runs VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT DO UPDATE
             SET phase = ?5, ended_at = ?6, nodes = ?7, machine_seconds = ?8, running_machine_seconds = ?9 RETURNING id",
        )?
        .query_row(
            params![record.job, record.run, namespace, name, record.phase.name(), ended_at, nodes, all, running],
            |row| row.get(0),
        )?;
    let (brief, whole) = (serde_json::to_string(&record.brief())?, serde_json::to_string(&record)?);
    run("REPLACE INTO documents VALUES (?, ?, ?)", params![id, brief, whole])?;

    run("DELETE FROM incidents WHERE id = ?", params![id])?;
    for it in record.all_incidents() {
        let at = ended_at.min(seconds(record.started_at) + it.age.as_secs_f64());
        run(
            "INSERT INTO incidents VALUES (?1, ?2, ?3, 1, ?4, ?5, ?6)
             ON CONFLICT DO UPDATE SET count = count + 1, at = max(at, ?4), text = ?5, machine = ?6",
            params![id, it.node, it.kind.name(), at, it.text, it.machine],
        )?;
    }
    for node in record.nodes.difference(&visited) {
        run(
            "INSERT INTO visits VALUES (?, ?, ?, 1) ON CONFLICT DO UPDATE SET runs = runs + 1",
            params![(ended_at / DAY).floor(), namespace, node],
        )?;
    }
    Ok(())
}
