//! Finds where this machine's Python processes are, and notes those that cannot answer.
//!
//! A rank that uses torch is asked through its page, which interrupts nothing. Any other gets a signal.

mod answers;
mod dumps;
mod idleness;
mod subjects;

use std::time::{Duration, Instant};

use answers::Answer;
use dumps::Dump;
use idleness::{Idleness, Work};
use paceline_model::{Activity, Occasion, Presence, Stack, libraries, limits};
use subjects::Subject;

use super::{Found, Monitor, Scene};

const POLL: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(4);
/// For the answers. SIGKILL does not wait, so the last look is brief.
const ANSWERS_WITHIN: Duration = Duration::from_secs(2);
const LAST_ANSWERS_WITHIN: Duration = Duration::from_millis(300);
const WORKERS_WITHIN: Duration = Duration::from_secs(1);
/// Shared among the ranks, so that the answer fits in a report.
const TOTAL_FRAMES: usize = 2048;

#[derive(Default)]
struct Looks {
    count: u32,
    idleness: Idleness,
}

/// What has come of asking one subject.
#[derive(Default)]
struct Reply {
    answer: Option<Answer>,
    dump: Option<Dump>,
}

pub(super) fn monitor() -> Monitor {
    let mut looks = Looks::default();
    let monitor = Monitor::new(&[], move |occasion, scene| Found {
        stacks: looks.take(occasion, scene),
        ..Found::default()
    });
    // After a mismatch, it holds up the stop until the ranks have said what they had entered.
    monitor.when(PATIENCE, |occasion, _| {
        matches!(occasion, Occasion::Request | Occasion::Mismatch | Occasion::Kill)
    })
}

impl Looks {
    fn take(&mut self, occasion: Occasion, scene: &Scene) -> Vec<Stack> {
        self.count += 1;
        let subjects = subjects::all(scene);
        let idle = self.idleness.since_last_look(&subjects);
        let replies = ask(&subjects, scene, self.count, occasion == Occasion::Kill);
        let most = limits::FRAMES.min(TOTAL_FRAMES / subjects.len().max(1));
        let deadline =
            Instant::now() + if occasion == Occasion::Request { WORKERS_WITHIN } else { Duration::ZERO };
        let stack = |((subject, reply), work): ((&Subject, Reply), Work)| {
            let awaits_device = reply.answer.as_ref().is_some_and(|answer| answer.awaits_device);
            let mut stack = stack(subject, reply, scene);
            // No restart makes up for a thread that is cut short at exit, so there the least write is work.
            stack.is_quiet = work.is_quiet
                && !awaits_device
                && !(work.has_written && libraries::is_exiting(&stack.frames));
            stack.is_idle = stack.is_quiet && !work.uses_cpu;
            if stack.activity == Activity::Loading {
                stack.worker_frames = dumps::of_a_busy_worker(subject, &scene.folder, deadline);
            }
            shorten(&mut stack.frames, most);
            shorten(&mut stack.worker_frames, most);
            stack
        };
        let stacks = subjects.iter().zip(replies).zip(idle).map(stack).collect();
        self.idleness.note_end_of_look(&subjects);
        stacks
    }
}

fn ask(subjects: &[Subject], scene: &Scene, request: u32, is_last: bool) -> Vec<Reply> {
    let (began, mut replies) = (Instant::now(), Vec::from_iter(subjects.iter().map(|_| Reply::default())));
    let (signal_after, within) =
        if is_last { (Duration::ZERO, LAST_ANSWERS_WITHIN) } else { (ANSWERS_WITHIN / 2, ANSWERS_WITHIN) };
    subjects.iter().filter_map(|subject| subject.page.as_deref()).for_each(|page| page.ask(request));
    loop {
        let mut is_complete = true;
        for (subject, reply) in subjects.iter().zip(&mut replies).filter(|(_, reply)| reply.answer.is_none())
        {
            reply.answer =
                subject.page.as_ref().and_then(|page| Answer::read(&scene.folder, page.pid, request));
            let can_answer = subject.running_python().is_some()
                && subject.page.as_ref().is_some_and(|page| page.process().is_some());
            let is_dumped = reply.dump.as_mut().map(Dump::is_whole);
            if reply.answer.is_none()
                && is_dumped.is_none()
                && (!can_answer || began.elapsed() >= signal_after)
            {
                reply.dump = subject.running_python().and_then(|python| {
                    Dump::request(python, scene.folder.join(format!("stack-{}", python.pid)))
                });
            }
            is_complete &=
                reply.answer.is_some() || (!can_answer && (reply.dump.is_none() || is_dumped == Some(true)));
        }
        // Any read of a disk is uninterruptible for a moment, so a process's state is seen twice.
        std::thread::sleep(POLL);
        if is_complete || began.elapsed() >= within {
            return replies;
        }
    }
}

fn stack(subject: &Subject, Reply { answer, dump }: Reply, scene: &Scene) -> Stack {
    let counters = subject.page.as_ref().map(|page| page.read());
    let presence = match (&answer, &counters) {
        (Some(answer), _) if answer.has_failed => Presence::Failed,
        (_, Some(counters)) if counters.is_final() && subject.python.is_none() => Presence::Exited,
        (Some(_), _) => Presence::Answered,
        (None, Some(_)) => Presence::Silent,
        (None, None) => Presence::Unknown,
    };
    let blocked =
        scene.is_output_blocked.then(|| "on a machine where nothing reads the agent's output".into());
    let is_evaluating = answer.as_ref().is_some_and(|answer| answer.is_evaluating);
    let (mut frames, groups) = match answer {
        Some(answer) => (answer.frames, answer.groups),
        None => (dump.map(|dump| dump.frames()).unwrap_or_default(), Vec::new()),
    };
    frames.retain(|frame| !libraries::is_ours(frame));
    let activity = match libraries::activity(&frames) {
        _ if subject.family.iter().any(|process| process.state == 't') => Activity::Debugging,
        activity if is_evaluating => activity.max(Activity::Evaluating),
        activity => activity,
    };
    Stack {
        role: subject.role.into(),
        rank: subject.rank,
        condition: subject
            .condition()
            .or(blocked.filter(|_| presence != Presence::Exited))
            .unwrap_or_default(),
        groups: if groups.is_empty() { counters.map(|it| it.groups()).unwrap_or_default() } else { groups },
        frames,
        presence,
        activity,
        ..Stack::default()
    }
}

/// A framework's frames go first, from the outside in, so that the user's own stay.
fn shorten(frames: &mut Vec<String>, most: usize) {
    while frames.len() > most {
        // The outermost frame is what shows that the script has ended.
        let inner = frames.len() - usize::from(libraries::is_exiting(frames));
        let librarys = frames
            .iter()
            .take(inner)
            .rposition(|frame| libraries::is_librarys(frame))
            .filter(|depth| *depth > 0);
        frames.remove(librarys.unwrap_or(frames.len() - 1));
    }
}
