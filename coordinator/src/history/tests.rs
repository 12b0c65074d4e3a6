//! The history on real files, with made-up runs and times.

use std::path::Path;
use std::time::{Duration, SystemTime};

use paceline_model::*;
use paceline_support::credentials::Token;

use super::database::Database;
use super::queries::Scope;
use crate::reader::Reader;

const DAY: Duration = Duration::from_secs(24 * 3600);

fn day(number: u32) -> SystemTime {
    SystemTime::UNIX_EPOCH + DAY * (20_000 + number)
}

/// It ran for a minute on two nodes, and failed on the first.
fn failed(job: &str, run: u32, nodes: [&str; 2], ended: SystemTime) -> Record {
    let minute = Duration::from_secs(60);
    let cause = Failure::new(FailureKind::Lost, Some(0), "was lost").during(0, minute).with_detail("frames");
    let cause = cause.on_node(Some(nodes[0]));
    let status = JobStatus {
        job: job.into(),
        size: 2,
        time: Times { running: minute * 3 / 4, recovering: minute / 4, ..Times::default() },
        attempts: vec![Span { ended: Some(minute), ..Span::default() }],
        failures: vec![cause.clone()],
        verdict: Some(Verdict::fatal(cause)),
        ..JobStatus::default()
    };
    let record = Record::new(RunId(run.into()).to_string(), &status, &Attempts::default());
    Record { nodes: nodes.map(String::from).into(), ..record.dated(ended) }
}

fn of(job: &str, run: u32) -> Record {
    failed(job, run, ["a", "b"], day(run))
}

fn with(records: &[Record]) -> Database {
    let mut database = Database::open(None).unwrap();
    database.write(records).unwrap();
    database
}

fn all(database: &Database) -> Vec<Record> {
    database.records((&HistoryQuery::default(), &Scope::all(), day(0))).unwrap().items
}

#[test]
fn a_key_opens_only_its_own_jobs() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "master").unwrap();
    let master = Token::from_file(file.path().to_str().unwrap()).unwrap();
    let database = with(&[of("red/a", 1), of("red/b", 2), of("blue/a", 3), of("redder/a", 4), of("red", 5)]);
    let read = |tokens: &[&Token], namespace: Option<&str>, name: Option<&str>| {
        let reader = Reader::Holder {
            own: master.clone(),
            presented: tokens.iter().map(|it| it.expose().into()).collect(),
        };
        let query = HistoryQuery {
            namespace: namespace.map(Into::into),
            name: name.map(Into::into),
            ..HistoryQuery::default()
        };
        let scope = database.scope(&query, &reader, day(9)).unwrap()?;
        let records = database.records((&query, &scope, day(9))).unwrap().items;
        let faults: u32 = database.nodes((&query, &scope, day(9))).unwrap().iter().map(|it| it.faults).sum();
        assert_eq!(faults as usize, records.len());
        Some(Vec::from_iter(records.into_iter().map(|it| it.job)).join(" "))
    };
    let (red, one, blues_run) = (master.for_namespace("red"), master.for_job("blue/a"), RunId(3).to_string());
    for (tokens, namespace, name, expected) in [
        (&[&master][..], None, None, Some("red redder/a blue/a red/b red/a")),
        (&[&master], None, Some("a"), Some("redder/a blue/a red/a")),
        (&[&red], None, None, Some("red/b red/a")),
        (&[&red], Some("red"), Some("c"), Some("")),
        (&[&red], None, Some(&*blues_run), Some("")),
        (&[&red], Some("blue"), None, None),
        (&[&red], Some(""), None, None),
        (&[&one], None, None, Some("blue/a")),
        (&[&one], None, Some(&blues_run), Some("blue/a")),
        (&[&one], Some("red"), Some("a"), None),
        (&[&red, &one, &red.for_job("red/a")], None, None, Some("blue/a red/b red/a")),
        (&[], None, None, None),
    ] {
        assert_eq!(read(tokens, namespace, name).as_deref(), expected, "{namespace:?} {name:?}");
    }
}

#[test]
fn a_run_that_is_written_again_counts_once_and_another_jobs_id_changes_nothing() {
    let forged = Record { phase: RunState::Succeeded, nodes: Default::default(), ..of("blue/a", 1) };
    let database = with(&[of("red/a", 1), of("red/a", 1), forged]);
    assert_eq!(all(&database).iter().find(|it| it.job == "red/a"), Some(&of("red/a", 1)));
    let query = HistoryQuery { namespace: Some("red".into()), ..HistoryQuery::default() };
    let nodes = database.nodes((&query, &Scope::all(), day(2))).unwrap();
    assert_eq!(Vec::from_iter(nodes.iter().map(|it| (&*it.node, it.faults, it.runs))), [("a", 1, 1)]);
    let usage = database.usage(day(0)).unwrap();
    assert!(usage.len() == 2 && usage.iter().all(|it| (it.running, it.total) == (90.0, 120.0)));
}

#[test]
fn a_run_that_no_coordinator_saw_end_has_vanished_with_all_that_was_known() {
    let running = |run| Record { phase: RunState::Running, verdict: None, ..of("a", run) };
    let mut database = with(&[running(1), running(3)]);
    assert_eq!(all(&database), []);
    let latest = database.records((&HistoryQuery::latest_of("a"), &Scope::all(), day(3)));
    assert_eq!(latest.unwrap().items, [running(3)]);
    database.give_up_on(day(2)).unwrap();
    assert_eq!(all(&database), [Record { phase: RunState::Vanished, ..running(1) }]);
}

#[test]
fn a_damaged_record_hides_no_other() {
    let database = with(&[of("a", 1), of("a", 2)]);
    database.connection.execute("UPDATE documents SET record = 'x' WHERE id = 2", []).unwrap();
    let listing = database.records((&HistoryQuery::default(), &Scope::all(), day(3))).unwrap();
    assert!(listing.items == [of("a", 1)] && listing.warning.unwrap().contains("damaged"));
}

#[test]
fn two_bad_nodes_do_not_clear_each_other_where_the_job_succeeds_elsewhere() {
    let lost = [failed("a", 1, ["bad", "x"], day(1)), failed("a", 2, ["worse", "x"], day(2))];
    let clean = |run| Record {
        phase: RunState::Succeeded,
        verdict: Some(Verdict::success()),
        attempts: Attempts::default(),
        ..of("a", run)
    };
    let faults = |database: Database| {
        let nodes = database.nodes((&HistoryQuery::default(), &Scope::all(), day(9))).unwrap();
        Vec::from_iter(nodes.iter().map(|it| it.faults))
    };
    let earlier = [5, 6].map(|run| Record { ended_at: day(0), ..clean(run) });
    assert_eq!(faults(with(&[earlier, lost.clone()].concat())), [0, 0]);
    assert_eq!(faults(with(&[lost, [clean(3), clean(4)]].concat())), [1, 1]);
}

#[test]
fn the_oldest_go_by_their_age_and_by_the_size_of_the_file() {
    let large = |run| Record { remarks: vec!["x".repeat(10_000)], ..of("a", run) };
    let mut database = with(&Vec::from_iter((1..=400).map(large)));
    let mut prune = |retention, most_bytes| {
        while database.prune(day(400), retention, most_bytes).unwrap() {}
        let count = |table| {
            database.connection.query_row(&format!("SELECT count(*) FROM {table}"), [], |it| it.get(0))
        };
        let kept = all(&database);
        assert_eq!(
            (kept[0].ended_at, count("documents"), count("incidents")),
            (day(400), Ok(kept.len() as u32), Ok(kept.len() as u32))
        );
        kept.len()
    };
    assert_eq!(prune(DAY * 1000, u64::MAX), 400);
    assert_eq!(prune(DAY * 150, u64::MAX), 151);
    assert!((30..50).contains(&prune(DAY * 150, 1 << 20)));
    assert_eq!(prune(DAY * 150, 1), 1);
}

#[test]
fn a_file_that_is_not_ours_to_write_is_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let [notes, other, later] = ["notes", "other", "later"].map(|name| folder.path().join(name));
    std::fs::write(&notes, "my notes\n".repeat(100)).unwrap();
    rusqlite::Connection::open(&other).unwrap().execute_batch("CREATE TABLE mine (a)").unwrap();
    Database::open(Some(&later)).unwrap().connection.execute_batch("PRAGMA user_version = 2").unwrap();
    for (path, why) in
        [(notes, "not a database"), (other, "another program's"), (later, "needs a later release")]
    {
        let before = std::fs::read(&path).unwrap();
        assert!(Database::open(Some(&path)).err().unwrap().to_string().contains(why));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}

/// A later release must pass this with the fixture as it is.
#[test]
fn a_history_of_format_1_opens_whole() {
    let (folder, fixture) = (
        tempfile::tempdir().unwrap(),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/release/fixtures/history-1.sql"),
    );
    let path = folder.path().join("history.db");
    rusqlite::Connection::open(&path)
        .unwrap()
        .execute_batch(&std::fs::read_to_string(fixture).unwrap())
        .unwrap();
    let mut database = Database::open(Some(&path)).unwrap();
    let stored: String =
        database.connection.query_row("SELECT record FROM documents", [], |it| it.get(0)).unwrap();
    let (stored, read) = (serde_json::from_str::<serde_json::Value>(&stored).unwrap(), all(&database));
    let read_again = serde_json::json!(read[0]);
    assert!(
        stored.as_object().unwrap().iter().all(|(name, value)| read_again[name] == *value),
        "{read_again:#}"
    );
    database.write(&[of("new", 1)]).unwrap();
    assert_eq!(all(&database).len(), 2);
}
