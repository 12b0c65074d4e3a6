//! Tells a node that troubles many jobs from a job that fails on many nodes. It only ever warns.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::SystemTime;

use paceline_model::{IncidentKind, NodeReport, libraries, split_job_name, text};

/// That some sound node is suspected by chance, however many there are.
const FALSE_ALARM: f64 = 0.05;
/// Until the other nodes have had many runs, it is assumed that one in twenty meets trouble on a sound node.
const PRIOR_TROUBLED: f64 = 0.5;
const PRIOR_RUNS: f64 = 10.0;
const JOBS_NAMED: usize = 5;

/// The incidents of one kind that one run had on one node.
#[derive(Clone, Debug)]
pub struct Tally {
    pub job: String,
    /// How many nodes the run had.
    pub job_nodes: u32,
    pub node: String,
    pub kind: IncidentKind,
    pub count: u32,
    /// Of the last.
    pub at: SystemTime,
    pub text: String,
    pub machine: Option<u32>,
}

impl Tally {
    /// Ranks, steps and addresses differ from one time to the next.
    fn error(&self) -> String {
        self.text.replace(|c: char| c.is_ascii_digit(), "")
    }

    /// If every rank raises such an error, the quickest node is always the first.
    fn is_of_the_scripts_logic(&self) -> bool {
        let name = self.text.split(':').next().unwrap_or_default();
        self.kind == IncidentKind::Error && libraries::LOGIC_ERRORS.contains(&name) && !self.is_of_a_gpu()
    }

    fn is_of_a_gpu(&self) -> bool {
        libraries::GPU_WORDS.iter().any(|word| self.text.contains(word))
    }

    /// What it is evidence of. Rank 0 runs code that no other does, and a sweep has its mistake in every job.
    fn witness(&self) -> (&str, String) {
        match self.kind == IncidentKind::Error
            && self.machine == Some(0)
            && self.job_nodes > 1
            && !self.is_of_a_gpu()
        {
            true => (split_job_name(&self.job).0, self.error()),
            false => (&self.job, String::new()),
        }
    }
}

/// The nodes that have had trouble, the most suspect first. `runs` counts every node's runs, troubled or not.
/// `clean_runs` counts those that succeeded with no trouble, for each job [`in_doubt`].
pub fn rank(
    tallies: &[Tally],
    runs: &BTreeMap<String, u32>,
    clean_runs: &BTreeMap<String, u32>,
) -> Vec<NodeReport> {
    let everywhere = failing_everywhere(tallies, clean_runs);
    let mut by_node = BTreeMap::<&str, (Vec<&Tally>, Vec<&Tally>)>::new();
    for tally in tallies {
        let (own, jobs) = by_node.entry(&tally.node).or_default();
        if everywhere.contains(&(&*tally.job, tally.kind)) { jobs.push(tally) } else { own.push(tally) }
    }
    let mut reports =
        Vec::from_iter(by_node.iter().filter_map(|(node, (own, jobs))| report(node, own, jobs, runs)));
    let all_troubled: f64 = reports.iter().map(|it| f64::from(it.jobs)).sum();
    let unlisted = reports.iter().filter(|it| !runs.contains_key(&it.node)).map(|it| it.runs);
    let all_runs: f64 = runs.values().copied().chain(unlisted).map(f64::from).sum();
    let nodes = runs.len().max(reports.len()) as f64;
    for (report, (own, _)) in reports.iter_mut().zip(by_node.values()) {
        let (jobs, runs) = (f64::from(report.jobs), f64::from(report.runs));
        let usual = (all_troubled - jobs + PRIOR_TROUBLED) / ((all_runs - runs).max(0.0) + PRIOR_RUNS);
        // Two scripts with a mistake each may well meet on one node.
        let enough = if own.iter().all(|it| it.kind == IncidentKind::Error) { 3 } else { 2 };
        let witnesses = report.jobs.min(witnesses(own));
        let stands_out = witnesses >= enough
            && all_runs > runs
            && chance_of_at_least(witnesses, runs * usual) < FALSE_ALARM / nodes;
        report.suspect = stands_out || report.bad_gpus > 0;
        report.reason = match report.jobs {
            _ if report.bad_gpus > 0 => "a GPU is faulty".into(),
            0 => "only jobs that fail on other nodes too".into(),
            1 => "only one job had trouble here".into(),
            _ if witnesses == 0 => "each job had an error of its own".into(),
            _ if BTreeSet::from_iter(own.iter().map(|it| it.witness())).len() == 1 => {
                "one error, and always on a job's first machine".into()
            }
            jobs if stands_out => {
                format!("{} had trouble here, far more than elsewhere", text::counted(jobs, "job"))
            }
            jobs => format!("{} had trouble here, which may be chance", text::counted(jobs, "job")),
        };
    }
    reports.sort_by_key(|it| {
        let incidents = it.faults.saturating_add(it.stragglers).saturating_add(it.bad_gpus);
        Reverse((it.suspect, it.jobs, incidents, it.last_at))
    });
    reports
}

/// A mistake in a script's logic speaks against a node only if another job has had the very same there.
fn witnesses(tallies: &[&Tally]) -> u32 {
    let mut jobs = HashMap::<_, HashSet<_>>::new();
    tallies.iter().for_each(|it| _ = jobs.entry(it.error()).or_default().insert(&it.job));
    let is_shared = |it: &Tally| jobs.get(&it.error()).is_some_and(|jobs| jobs.len() > 1);
    let telling = tallies.iter().filter(|it| !it.is_of_the_scripts_logic() || is_shared(it));
    BTreeSet::from_iter(telling.map(|it| it.witness())).len() as u32
}

/// The jobs that fail everywhere, unless they have had enough runs with no trouble since that moment.
pub fn in_doubt(tallies: &[Tally]) -> BTreeMap<&str, SystemTime> {
    let (everywhere, mut first) = (failing_everywhere(tallies, &BTreeMap::new()), BTreeMap::new());
    for tally in tallies.iter().filter(|it| everywhere.contains(&(&*it.job, it.kind))) {
        first.entry(&*tally.job).and_modify(|at| *at = tally.at.min(*at)).or_insert(tally.at);
    }
    first
}

/// A job's trouble is its own if it came on half of its nodes and in most of its runs, or if one error came on two nodes.
/// It is not if one node had most of it, and a GPU's never is.
fn failing_everywhere<'a>(
    tallies: &'a [Tally],
    clean_runs: &BTreeMap<String, u32>,
) -> HashSet<(&'a str, IncidentKind)> {
    let mut by_job = BTreeMap::<_, Vec<&Tally>>::new();
    for tally in tallies.iter().filter(|it| it.kind != IncidentKind::Gpu) {
        by_job.entry((&*tally.job, tally.kind)).or_default().push(tally);
    }
    let is_own = |(job, kind): (&str, _), tallies: &[&Tally]| {
        let mut counts = BTreeMap::<_, u64>::new();
        tallies.iter().for_each(|it| *counts.entry(&it.node).or_default() += u64::from(it.count));
        let is_spread = 3 * counts.values().max().unwrap_or(&0) <= 2 * counts.values().sum::<u64>();
        let is_widespread = tallies.iter().any(|it| 2 * counts.len() >= it.job_nodes as usize)
            && clean_runs.get(job).is_none_or(|clean| (*clean as usize) < tallies.len());
        let mut first_seen = HashMap::new();
        let mut recurs = |it: &&Tally| *first_seen.entry(it.error()).or_insert(it.node.clone()) != it.node;
        is_spread && (is_widespread || (kind == IncidentKind::Error && tallies.iter().any(&mut recurs)))
    };
    by_job.into_iter().filter(|(key, tallies)| is_own(*key, tallies)).map(|(key, _)| key).collect()
}

/// With no judgement yet. `of_jobs` are the tallies that are their jobs' own.
fn report(
    node: &str,
    own: &[&Tally],
    of_jobs: &[&Tally],
    runs: &BTreeMap<String, u32>,
) -> Option<NodeReport> {
    let sum = |kinds: &[IncidentKind]| {
        own.iter().filter(|it| kinds.contains(&it.kind)).fold(0, |sum, it| it.count.saturating_add(sum))
    };
    let jobs = BTreeSet::from_iter(own.iter().map(|it| &it.job)).len() as u32;
    let others = BTreeSet::from_iter(of_jobs.iter().map(|it| &it.job));
    let last = if own.is_empty() { of_jobs } else { own }.iter().max_by_key(|it| it.at)?;
    Some(NodeReport {
        node: node.into(),
        suspect: false,
        reason: String::new(),
        jobs,
        runs: runs.get(node).copied().unwrap_or(0).max(jobs),
        faults: sum(&[IncidentKind::Error, IncidentKind::Fault]),
        stragglers: sum(&[IncidentKind::Straggler]),
        bad_gpus: sum(&[IncidentKind::Gpu]),
        jobs_failing_everywhere: others.into_iter().take(JOBS_NAMED).cloned().collect(),
        last_at: last.at,
        last_job: last.job.clone(),
        last_text: last.text.clone(),
    })
}

/// Poisson's tail. It works in logarithms, since a busy node may expect thousands.
fn chance_of_at_least(count: u32, expected: f64) -> f64 {
    let terms = (1..=count).scan(-expected, |log, next| {
        Some(std::mem::replace(log, *log + (expected / f64::from(next)).ln()).exp())
    });
    1.0 - terms.sum::<f64>()
}

#[cfg(test)]
mod tests {
    use IncidentKind::*;

    use super::*;

    fn tally(job: &str, job_nodes: u32, node: &str, kind: IncidentKind, text: &str) -> Tally {
        let (job, node, text) = (job.into(), node.into(), text.into());
        Tally { job, job_nodes, node, kind, count: 4, at: SystemTime::UNIX_EPOCH, text, machine: Some(1) }
    }

    fn cluster(nodes: u32, runs: u32) -> BTreeMap<String, u32> {
        (0..nodes).map(|node| (format!("n{node}"), runs)).collect()
    }

    fn rank(tallies: &[Tally], runs: &BTreeMap<String, u32>) -> Vec<NodeReport> {
        super::rank(tallies, runs, &BTreeMap::new())
    }

    fn suspects(tallies: &[Tally], runs: &BTreeMap<String, u32>) -> Vec<String> {
        rank(tallies, runs).into_iter().filter(|it| it.suspect).map(|it| it.node).collect()
    }

    #[test]
    fn a_node_that_troubles_several_jobs_comes_before_those_of_a_job_that_fails_everywhere() {
        let mut tallies = Vec::from_iter(["n0", "n1", "n2"].map(|node| tally("broken", 3, node, Error, "E")));
        tallies.extend([tally("a", 2, "n3", Fault, "was lost"), tally("b", 2, "n3", Straggler, "slow")]);
        tallies.extend([tally("c", 2, "n1", Error, "KeyError"), tally("d", 2, "n3", Error, "CUDA error")]);
        let ranked = rank(&tallies, &cluster(4, 3));
        let rows = ranked.iter().map(|it| (&*it.node, it.suspect, it.jobs, it.jobs_failing_everywhere.len()));
        assert_eq!(
            Vec::from_iter(rows),
            [("n3", true, 3, 0), ("n1", false, 1, 1), ("n0", false, 0, 1), ("n2", false, 0, 1)]
        );
    }

    #[test]
    fn a_large_job_keeps_its_own_error_but_not_its_lost_machines() {
        let both = |kind, texts: [&str; 2]| {
            let tallies = [tally("big", 500, "n0", kind, texts[0]), tally("big", 500, "n1", kind, texts[1])];
            rank(&tallies, &cluster(500, 1))[0].jobs
        };
        assert_eq!(both(Error, ["NaN at step 7", "NaN at step 90"]), 0);
        assert_eq!(both(Error, ["NaN", "CUDA error"]), 1);
        assert_eq!(both(Fault, ["was lost"; 2]), 1);
    }

    #[test]
    fn one_fault_elsewhere_clears_no_node() {
        let of = |(job, good)| {
            [tally(job, 2, "n0", Fault, "killed"), Tally { count: 1, ..tally(job, 2, good, Fault, "killed") }]
        };
        let tallies = [("a", "n1"), ("b", "n2"), ("c", "n3")].map(of).concat();
        let mut runs = cluster(8, 12);
        runs.insert("n0".into(), 4);
        assert_eq!(suspects(&tallies, &runs), ["n0"]);
    }

    #[test]
    fn a_sweeps_mistake_on_rank_0_is_one_witness() {
        let sweep = |machine, text| {
            let tallies =
                (0..9).map(|job| Tally { machine, ..tally(&format!("u/sweep-{job}"), 3, "n0", Error, text) });
            suspects(&Vec::from_iter(tallies), &cluster(3, 9)).len()
        };
        assert_eq!(
            [sweep(Some(0), "No such file"), sweep(Some(1), "No such file"), sweep(Some(0), "CUDA error")],
            [0, 1, 1]
        );
    }

    #[test]
    fn the_node_that_is_first_to_raise_each_jobs_own_error_is_sound() {
        let is_suspect = |texts: [&str; 3]| {
            let tallies =
                (0..).zip(texts).map(|(team, text)| tally(&format!("t{team}/j"), 3, "n0", Error, text));
            rank(&Vec::from_iter(tallies), &cluster(9, 3))[0].suspect
        };
        assert!(!is_suspect(["KeyError: 'labels'", "ValueError: bad rate", "AssertionError"]));
        assert!(is_suspect(["ValueError: no such shard"; 3]));
        assert!(is_suspect(["OSError: [Errno 5] /a", "RuntimeError: HIP error", "ValueError: no GPU"]));
    }

    #[test]
    fn a_gpu_needs_no_second_witness_and_scripts_need_three() {
        let errors =
            |count| Vec::from_iter((0..count).map(|job| tally(&format!("j{job}"), 1, "n0", Error, "E")));
        assert_eq!(suspects(&[tally("a", 1, "n0", Gpu, "ECC")], &cluster(1, 1)), ["n0"]);
        assert_eq!(suspects(&errors(2), &cluster(3, 3)), [""; 0]);
        assert_eq!(suspects(&errors(3), &cluster(3, 3)), ["n0"]);
        assert_eq!(suspects(&errors(30), &cluster(1, 30)), [""; 0], "there is no node to compare with");
    }

    #[test]
    fn where_scripts_fail_at_random_only_a_bad_node_is_suspected() {
        let mut false_alarms = 0;
        for seed in 0..40 {
            let (mut rng, mut tallies) = (fastrand::Rng::with_seed(seed), Vec::new());
            for job in 0..100 * 60 {
                let node = job % 100;
                if rng.f64() < if node == 7 { 0.7 } else { 0.15 } {
                    tallies.push(tally(&format!("j{job}"), 1, &format!("n{node}"), Error, "E"));
                }
            }
            let found = suspects(&tallies, &cluster(100, 60));
            assert_eq!(found.first().unwrap(), "n7");
            false_alarms += found.len() - 1;
        }
        assert!(false_alarms as f64 <= 40.0 * FALSE_ALARM, "{false_alarms}");
    }
}
