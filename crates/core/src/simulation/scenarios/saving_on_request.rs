//! `--auto-resume`, `--save-every` and `agent checkpoint`.

use paceline_model::Stage;
use paceline_model::saving::{Outcome, Reply, SaveEvery};

use super::*;
use crate::simulation::JOB;

fn listening(setup: Setup, every: SaveEvery) -> Setup {
    let policy = Policy { save_every: every, ..setup.policy };
    Setup { save_time: Some(seconds(3)), machines: 3, peers_notice: false, policy, ..stepping(setup) }
}

impl World {
    fn request_save(&mut self, ticket: u64) -> Outcome {
        let mut outcome = None;
        self.with_coordinator(self.sites.len() - 1, |core, now| {
            outcome = core.request_save(now, JOB, ticket)
        });
        outcome.unwrap()
    }

    fn is_any_signalled(&self) -> bool {
        self.pods.iter().any(|pod| pod.processes.as_ref().is_none_or(|it| it.asked_to_stop))
    }

    /// As of the first signal to any rank.
    #[track_caller]
    fn steps_saved_by_all(&mut self) -> Vec<u64> {
        assert!(self.run(seconds(30), World::is_any_signalled));
        assert!(self.pods.iter().all(|pod| pod.saved_steps == self.pods[0].saved_steps));
        self.pods[0].saved_steps.clone()
    }
}

#[test]
fn no_rank_is_signalled_until_all_have_saved_one_step() {
    for pod in [0, 2] {
        let setup = Setup { latency: Duration::from_millis(400), ..Setup::default() };
        let mut job = running(listening(setup, SaveEvery::Off));
        job.sigterm(pod);
        assert_eq!(job.steps_saved_by_all().len(), 1);
        job.run_for(seconds(10));
        assert_eq!(
            (job.said(1, "the ranks have saved step"), job.causes(1)),
            (1, vec![(Preempted, Some(pod as u32))])
        );
    }
}

#[test]
fn a_stop_takes_over_a_save_that_is_under_way_and_minds_no_full_disk() {
    let mut job = running(listening(Setup::default(), SaveEvery::Off));
    assert_eq!(job.request_save(1), Outcome::Waiting);
    job.run_for(seconds(1));
    job.sigterm(1);
    assert_eq!(job.steps_saved_by_all().len(), 1);

    let mut job = waiting(listening(Setup::default(), SaveEvery::Interval(seconds(30))), &[0, 1, 2]);
    job.pods[2].trouble.is_short_of_room = true;
    job.run_for(seconds(100));
    assert_eq!(job.said(0, "the disk of machine 2 would have no room left"), 1);
    job.sigterm(1);
    assert_eq!(job.steps_saved_by_all().len(), 1);
}

#[test]
fn ranks_that_cannot_save_in_time_still_get_their_signal() {
    let mut job =
        running(Setup { save_time: Some(seconds(60)), ..listening(Setup::default(), SaveEvery::Off) });
    let since = job.now;
    job.sigterm(1);
    assert_eq!((job.steps_saved_by_all(), job.now - since), (vec![], seconds(24)));

    let mut job = running(listening(Setup::default(), SaveEvery::Off));
    job.handle(2, Event::Listens(false));
    job.run_for(seconds(1));
    assert!(matches!(job.request_save(1), Outcome::Refused(why) if why.contains("needs --auto-resume")));
    job.sigterm(1);
    assert!(job.run(seconds(1), World::is_any_signalled));
}

#[test]
fn a_request_is_answered_when_all_have_saved_or_the_attempt_has_ended() {
    let mut job = running(listening(standalone(), SaveEvery::Off));
    job.request_save(1);
    job.run_for(seconds(2));
    assert_eq!([1, 2].map(|ticket| job.request_save(ticket)), [Outcome::Waiting, Outcome::Waiting]);
    job.run_for(seconds(2));
    let step = job.pods[2].saved_steps[0];
    assert_eq!([1, 2].map(|ticket| job.request_save(ticket)), [Outcome::Saved { step }, Outcome::Waiting]);
    job.crash(1);
    assert_eq!(job.request_save(2), Outcome::Refused("the attempt ended first".into()));
}

#[test]
fn routine_saves_take_three_hundredths_of_the_time_at_first_and_less_as_no_fault_comes() {
    let mut job = running(listening(Setup::default(), SaveEvery::Auto));
    let mut share_of = |time: u64| {
        let before = job.pods[1].saved_steps.len();
        job.run_for(seconds(time));
        (job.pods[1].saved_steps.len() - before) as f64 * 3.0 / time as f64
    };
    // After 12,000 s, a save of 3 s is worth making every 275 s.
    let [first, _, later] = [1000, 8000, 6000].map(&mut share_of);
    assert!((0.027..=0.0303).contains(&first) && (0.0105..=0.0115).contains(&later), "{first} {later}");
    assert_eq!(job.attempts_of(1), [0]);
}

#[test]
fn one_slow_save_is_paid_for_over_the_next_few_pauses() {
    let mut job = waiting(listening(Setup::default(), SaveEvery::Auto), &[0, 1, 2]);
    let began = job.now;
    // The time of a save for which that pause is the right one.
    let mut reckoned_before = |took: u64| {
        job.setup.save_time = Some(seconds(took));
        let (count, since) = (job.pods[0].saved_steps.len(), job.now);
        assert!(job.run(seconds(1000), |job| job.pods[0].saved_steps.len() > count));
        let (pause, age) = ((job.now - since).as_secs_f64() - took as f64, (job.now - began).as_secs_f64());
        (pause * 3.0 / 97.0).min(pause * pause / 2.0 / (600.0 + age)).round()
    };
    // The first save's time is forgotten once there is a second.
    let times = [20, 3, 3, 3, 3, 3, 3, 9, 3, 3, 3, 3, 3, 3, 3].map(&mut reckoned_before);
    assert_eq!(times[1..], [20, 3, 3, 3, 3, 3, 3, 4, 4, 4, 4, 4, 4, 3].map(f64::from));
}

#[test]
fn whenever_the_coordinator_is_lost_all_ranks_save_or_none_does() {
    let mut counts = std::collections::BTreeSet::new();
    for millis in (0..1500).step_by(50) {
        let mut job =
            running(listening(Setup { latency: Duration::from_millis(400), ..standalone() }, SaveEvery::Off));
        job.request_save(1);
        job.run_for(Duration::from_millis(millis));
        job.end_coordinator(0, millis % 100 == 0);
        job.run_for(seconds(20));
        let is_sound = |pod: &crate::simulation::Pod| {
            let state = pod.agent.state();
            let is_held = state.answer.is_some_and(|it| matches!(it.reply, Reply::Ready { .. }));
            state.stage == Stage::Training && !is_held && pod.saved_steps == job.pods[0].saved_steps
        };
        assert!(job.pods.iter().all(is_sound), "after {millis} ms");
        counts.insert(job.pods[0].saved_steps.len());
    }
    assert_eq!(counts, [0, 1].into());
}

#[test]
fn a_grace_that_is_too_short_for_the_measured_save_is_named_once() {
    for (save, warnings) in [(20, 0), (24, 1)] {
        let setup = listening(Setup::default(), SaveEvery::Interval(seconds(5)));
        let mut job = running(Setup { save_time: Some(seconds(save)), ..setup });
        for _ in 0..30 {
            job.run_for(seconds(2));
            let training = paceline_model::Training { saves: job.save_times(1), ..job.training(1) };
            job.handle(1, Event::Paced(training.into()));
        }
        assert_eq!(
            job.said(1, "a step takes 100ms and a save 24s, so a preemption may not leave the time"),
            warnings
        );
    }
}
