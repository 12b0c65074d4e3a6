//! What readers get from the history. Each sees only the jobs that its tokens open.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use paceline_core::nodes::{self, Tally};
use paceline_model::{HistoryQuery, IncidentKind, Listing, NodeReport, Record, limits, split_job_name};
use rusqlite::types::Value;
use rusqlite::{Row, params_from_iter};

use super::database::{DAY, Database, Outcome, seconds};
use crate::reader::Reader;

const MOST_RECORDS: u32 = 1000;
/// A job's token does not say which job it is for, so it is tried on this many of the latest.
const JOBS_TRIED: u32 = 256;

/// Conditions on `runs`, with their values.
#[derive(Clone, Default)]
pub(super) struct Filter(Vec<(&'static str, Value)>);

impl Filter {
    fn and(mut self, condition: &'static str, value: Option<impl Into<Value>>) -> Self {
        self.0.extend(value.map(|value| (condition, value.into())));
        self
    }

    /// A name may be a job's or a run's, and each has an index of its own.
    fn asked(query: &HistoryQuery, now: SystemTime) -> Vec<Self> {
        let filter = Self::default()
            .and("ended_at >= ?", since(query, now))
            .and("namespace = ?", query.namespace.clone());
        match &query.name {
            Some(name) => ["name = ?", "run = ?"].map(|it| filter.clone().and(it, Some(name.clone()))).into(),
            None => vec![filter],
        }
    }
}

fn since(query: &HistoryQuery, now: SystemTime) -> Option<f64> {
    (query.within_seconds > 0).then(|| seconds(now) - query.within_seconds as f64)
}

/// What a reader may see: a filter for each namespace or job that it opens, or one for all.
pub(super) struct Scope(Vec<Filter>);

/// Of one namespace's runs, in seconds times machines.
pub(crate) struct Usage {
    pub namespace: String,
    pub total: f64,
    pub running: f64,
}

impl Database {
    /// `WHERE` in `sql` gets the filter's conditions.
    fn select<T>(
        &self,
        sql: &str,
        Filter(filter): &Filter,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Outcome<Vec<T>> {
        let conditions = String::from_iter(filter.iter().map(|(condition, _)| format!("{condition} AND ")));
        let mut statement =
            self.connection.prepare_cached(&sql.replace("WHERE ", &format!("WHERE {conditions}")))?;
        let rows = statement.query_map(params_from_iter(filter.iter().map(|(_, value)| value)), read)?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    /// `None` if the reader's tokens open nothing that the query is about.
    pub(super) fn scope(
        &self,
        query: &HistoryQuery,
        reader: &Reader,
        now: SystemTime,
    ) -> Outcome<Option<Scope>> {
        if reader.sees_every_job() {
            return Ok(Some(Scope::all()));
        }
        let mut namespaces = match &query.namespace {
            Some(namespace) => vec![namespace.clone()],
            None => {
                self.select("SELECT DISTINCT namespace FROM runs", &Filter::default(), |row| row.get(0))?
            }
        };
        namespaces.retain(|it| reader.opens_namespace(it));
        let named = query.name.as_ref().map(|name| match query.namespace.as_deref() {
            None | Some("") => name.clone(),
            Some(namespace) => format!("{namespace}/{name}"),
        });
        let mut jobs = BTreeSet::from_iter(named);
        for filter in Filter::asked(query, now) {
            let sql = format!("SELECT job FROM runs WHERE 1 ORDER BY ended_at DESC LIMIT {JOBS_TRIED}");
            jobs.extend(self.select(&sql, &filter, |row| row.get::<_, String>(0))?);
        }
        jobs.retain(|job| namespaces.iter().all(|it| it != split_job_name(job).0) && reader.opens(job));
        let namespaces = namespaces.into_iter().map(|it| Filter::default().and("namespace = ?", Some(it)));
        let jobs = jobs.into_iter().map(|it| Filter::default().and("job = ?", Some(it)));
        Ok(Some(Scope(namespaces.chain(jobs).collect())).filter(|scope| !scope.0.is_empty()))
    }

    pub(super) fn records(
        &self,
        (query, scope, now): (&HistoryQuery, &Scope, SystemTime),
    ) -> Outcome<Listing<Record>> {
        let limit = if query.limit == 0 { MOST_RECORDS } else { query.limit.min(MOST_RECORDS) };
        let state = if query.unfinished { "1" } else { "phase != 'running'" };
        let sql = format!("SELECT ended_at, id FROM runs WHERE {state} ORDER BY ended_at DESC LIMIT {limit}");
        let mut found = Vec::<(f64, i64)>::new();
        for filter in scope.narrowing(Filter::asked(query, now)) {
            found.extend(self.select(&sql, &filter, |row| <(f64, i64)>::try_from(row))?);
        }
        found.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
        found.dedup();
        let column = if query.brief { "brief" } else { "record" };
        let mut document =
            self.connection.prepare_cached(&format!("SELECT {column} FROM documents WHERE id = ?"))?;
        let (mut listing, mut bytes) = (Listing { items: Vec::new(), warning: None }, 0);
        for (_, id) in found.into_iter().take(limit as usize) {
            let json: String = document.query_row([id], |row| row.get(0))?;
            bytes += json.len();
            if bytes > limits::REPLY_BYTES / 2 {
                listing.warning = Some("the earlier runs do not fit in one reply".into());
                break;
            }
            match serde_json::from_str(&json) {
                Ok(record) => listing.items.push(record),
                Err(error) => {
                    listing.warning = Some(format!("a run is left out, as its record is damaged: {error}"))
                }
            }
        }
        Ok(listing)
    }

    pub(super) fn nodes(
        &self,
        (query, scope, now): (&HistoryQuery, &Scope, SystemTime),
    ) -> Outcome<Vec<NodeReport>> {
        let (since, mut tallies, mut runs) = (since(query, now), Vec::new(), BTreeMap::<String, u32>::new());
        let asked = Filter::asked(query, now).into_iter().map(|it| it.and("at >= ?", since));
        for filter in scope.narrowing(asked.collect()) {
            let sql = "SELECT job, nodes, node, kind, count, at, text, machine FROM runs JOIN incidents USING (id) WHERE 1";
            tallies.extend(self.select(sql, &filter, |row| {
                let at =
                    Duration::try_from_secs_f64(row.get(5)?).unwrap_or_default().min(100 * limits::DURATION);
                Ok(Tally {
                    job: row.get(0)?,
                    job_nodes: row.get(1)?,
                    node: row.get(2)?,
                    kind: IncidentKind::from_name(row.get_ref(3)?.as_str()?).unwrap_or(IncidentKind::Error),
                    count: row.get(4)?,
                    at: SystemTime::UNIX_EPOCH + at,
                    text: row.get(6)?,
                    machine: row.get(7)?,
                })
            })?);
        }
        // Visits are counted by namespace, so a job's token opens none.
        let days = Filter::default().and("day >= ?", since.map(|it| (it / DAY).floor()));
        let filters = scope.narrowing(vec![days.and("namespace = ?", query.namespace.clone())]);
        for filter in filters.iter().filter(|it| it.0.iter().all(|(condition, _)| *condition != "job = ?")) {
            let sql = "SELECT node, runs FROM visits WHERE 1";
            for (node, count) in self.select(sql, filter, |row| <(String, u32)>::try_from(row))? {
                let sum = runs.entry(node).or_default();
                *sum = sum.saturating_add(count);
            }
        }
        let mut clean_runs = BTreeMap::<String, u32>::new();
        for (job, first) in nodes::in_doubt(&tallies) {
            let later = Filter::default().and("ended_at >= ?", Some(seconds(first)));
            let sql = "SELECT count(*) FROM runs LEFT JOIN incidents USING (id) WHERE phase = 'succeeded' AND node IS NULL";
            let count = self.select(sql, &later.and("job = ?", Some(job.to_owned())), |row| row.get(0))?;
            clean_runs.extend(count.into_iter().map(|count| (job.to_owned(), count)));
        }
        Ok(nodes::rank(&tallies, &runs, &clean_runs))
    }

    pub(super) fn usage(&self, since: SystemTime) -> Outcome<Vec<Usage>> {
        let sql = "SELECT namespace, sum(machine_seconds), sum(running_machine_seconds) FROM runs WHERE 1 GROUP BY +namespace ORDER BY 2 DESC";
        let filter = Filter::default().and("ended_at >= ?", Some(seconds(since)));
        self.select(sql, &filter, |row| {
            Ok(Usage { namespace: row.get(0)?, total: row.get(1)?, running: row.get(2)? })
        })
    }
}

impl Scope {
    pub(super) fn all() -> Self {
        Self(vec![Filter::default()])
    }

    /// Each of these, within each of its own.
    fn narrowing(&self, asked: Vec<Filter>) -> Vec<Filter> {
        let both =
            |own: &Filter| asked.iter().map(|it| Filter([&*it.0, &*own.0].concat())).collect::<Vec<_>>();
        self.0.iter().flat_map(both).collect()
    }
}
