//! What is written down of a job, and which node a cause names.

use paceline_model::{Activity, IncidentKind, Record, RunState, Topic};

use super::*;

impl World {
    fn only_record(&self) -> &Record {
        assert_eq!(self.history.len(), 1, "{:#?}", self.history);
        self.history.values().next().unwrap()
    }

    fn kept_by(&self, pod: usize) -> Record {
        let agent = &self.pods[pod].agent;
        Record::new(String::new(), &agent.status_to_keep(self.now, &Default::default()), agent.history())
    }

    fn nodes_blamed(&self, pod: usize) -> Vec<Option<&str>> {
        self.pods[pod].ledger().failures.iter().map(|cause| cause.node.as_deref()).collect()
    }
}

#[test]
fn a_lost_pod_names_its_own_node_and_not_its_successors() {
    for (lost, wait) in [(1, 1), (1, 60), (0, 1), (0, 60)] {
        let mut job = running(Setup { machines: 3, ..Setup::default() });
        job.power_off(lost);
        job.run_for(seconds(wait));
        job.start_pod(lost as u32);
        job.finish();
        assert_eq!(job.nodes_blamed(2), [Some(&*format!("node-{lost}"))], "{lost} {wait}");
    }
}

#[test]
fn a_record_has_every_attempt_and_people_hear_of_each_once() {
    let mut job = running(Setup {
        work: seconds(1000),
        policy: with_policy(|it| it.max_restarts = 11).policy,
        ..standalone()
    });
    (0..12).for_each(|turn| job.crash(turn % 2));
    job.finish();
    let record = job.only_record();
    assert_eq!((record.phase, record.attempt_count, record.causes().count()), (RunState::Failed, 12, 12));
    assert_eq!(Vec::from_iter(&record.nodes), ["node-0", "node-1"]);
    assert_eq!(
        record.all_incidents().filter(|it| it.node == "node-1" && it.kind == IncidentKind::Fault).count(),
        6
    );
    let topics = Vec::from_iter(job.announced.iter().map(|it| it.topic));
    assert_eq!(topics, [&[Topic::Restart; 11][..], &[Topic::Failed]].concat());
}

#[test]
fn a_job_whose_agents_all_die_has_vanished_and_one_that_is_deleted_was_stopped() {
    let mut job = running(standalone());
    (0..2).for_each(|pod| job.power_off(pod));
    job.run_for(seconds(60));
    let record = job.only_record();
    assert_eq!(
        (record.phase, &*record.cause().unwrap().summary),
        (RunState::Vanished, "every machine fell silent")
    );
    assert!(record.time.total() <= seconds(20) && record.all_incidents().next().is_none());

    let mut job = running(standalone());
    (0..2).for_each(|pod| job.sigterm(pod));
    job.run_for(seconds(60));
    assert_eq!(
        (job.only_record().phase, job.only_record().cause().unwrap().kind),
        (RunState::Stopped, Preempted)
    );
}

#[test]
fn a_job_that_is_deleted_or_dies_in_a_stall_is_remembered_with_that_and_its_lost_time() {
    for (end, phase) in
        [(World::sigterm as fn(&mut _, _), RunState::Stopped), (World::power_off, RunState::Vanished)]
    {
        let mut job = running(stepping(standalone()));
        job.get_stuck(1);
        job.run_for(seconds(300));
        assert_eq!(job.status().unwrap().time_left, None);
        (0..2).for_each(|pod| end(&mut job, pod));
        job.run_for(seconds(60));
        let (record, cause) = (job.only_record(), job.only_record().cause().unwrap());
        assert!(record.phase == phase && record.goodput < 0.1, "{record:#?}");
        assert!(
            cause.summary.ends_with("during a stall") && cause.detail.contains("train.py:7 in load"),
            "{cause:?}"
        );
    }
}

#[test]
fn each_agent_keeps_a_stall_for_as_long_as_it_lasts() {
    let mut job = running(stepping(standalone()));
    job.get_stuck(1);
    job.run_for(seconds(300));
    for record in [0, 1].map(|pod| job.kept_by(pod)) {
        let cause = record.cause().unwrap();
        assert!(
            cause.summary.starts_with("no progress for 5m") && cause.detail.contains("train.py:7 in load"),
            "{cause:?}"
        );
        assert!(record.lasted(cause).unwrap() < seconds(30), "{record:#?}");
    }
    job.sigterm(0);
    job.run_for(seconds(60));
    assert!(!job.pods[1].agent.is_stalled());
    assert_eq!(job.kept_by(1).cause().unwrap().summary.matches("during a stall").count(), 1);
}

#[test]
fn a_step_ends_an_agents_stall_while_the_coordinator_is_away() {
    let mut job = running(stepping(standalone()));
    job.get_stuck(1);
    job.run_for(seconds(60));
    job.partition_coordinator(0, true);
    for is_stalled in [true, false] {
        job.run_for(seconds(30));
        job.handle(0, Event::Paced(job.training(0).into()));
        assert_eq!(job.kept_by(0).cause().is_some(), is_stalled);
        job.pods[1].processes.as_mut().unwrap().stuck_since = None;
    }
}

#[test]
fn an_evaluation_is_no_lost_time_unless_it_turns_into_a_hang_or_never_ends() {
    for (then, after, is_lost) in [
        (Activity::Evaluating, 100, false),
        (Activity::Unknown, 100, true),
        (Activity::Evaluating, 2400, true),
    ] {
        let mut job = running(stepping(standalone()));
        job.pods[1].trouble.activity = Activity::Evaluating;
        job.get_stuck(1);
        job.run_for(seconds(100));
        job.pods[1].trouble.activity = then;
        job.run_for(seconds(after));
        assert_eq!(job.said(0, "no progress for"), 1 + usize::from(is_lost));
        assert_eq!(job.kept_by(0).cause().is_some(), is_lost);
        (0..2).for_each(|pod| job.sigterm(pod));
        job.run_for(seconds(60));
        let record = job.only_record();
        assert_eq!(
            (record.goodput < 0.5, record.cause().unwrap().summary.contains("stall")),
            (is_lost, is_lost)
        );
    }
}

#[test]
fn a_look_that_nobody_answers_replaces_no_stacks() {
    for moment in 30..45 {
        let mut job = running(stepping(standalone()));
        job.get_stuck(1);
        job.run_for(seconds(moment));
        (0..2).for_each(|pod| job.power_off(pod));
        job.run_for(seconds(60));
        let cause = job.only_record().cause().unwrap();
        assert!(cause.detail.contains("train.py:7 in load"), "{moment}: {cause:?}");
    }
}

#[test]
fn a_job_that_was_only_out_of_touch_comes_back_in_the_same_record() {
    let mut job = running(standalone());
    job.partition_coordinator(0, true);
    job.run_for(seconds(30));
    assert_eq!(job.only_record().phase, RunState::Vanished);
    job.partition_coordinator(0, false);
    assert_eq!(job.finish(), [0, 0]);
    assert_eq!((job.only_record().phase, job.only_record().causes().count()), (RunState::Succeeded, 0));
}

#[test]
fn a_job_that_never_starts_is_recorded_with_its_verdict() {
    let mut job = waiting(standalone(), &[0]);
    assert_eq!(job.finish(), [124]);
    let record = job.only_record();
    assert_eq!(
        (record.phase, record.attempt_count, record.cause().unwrap().kind),
        (RunState::Failed, 0, Absent)
    );
}

#[test]
fn a_leader_writes_nothing_down_for_a_job_that_ends_with_a_verdict() {
    let mut job = running(Setup::default());
    job.finish();
    assert!(job.history.is_empty());
}
