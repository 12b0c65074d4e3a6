//! Which agent is each machine's, and who must wait or go.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_model::{
    Directive, Failure, FailureKind, Hello, Ledger, Order, Shape, Stage, Want, limits, text,
};

use super::agent::Agent;
use super::context::{Candidate, Context, Effect, StreamId};
use super::machines::{Group, Machines, Mark};
use super::recovery;
use super::state::JobState;

/// Longer than stale DNS lasts, and shorter than the wait for a machine after a recovery.
const RIVAL_WINDOW: Duration = Duration::from_secs(38);
/// How long a pod that comes after the end waits for signs of a rerun. The later it comes, the likelier one is.
const RERUN_WINDOW: RangeInclusive<Duration> = Duration::from_secs(60)..=Duration::from_secs(600);

/// What is to become of a candidate.
pub(super) enum Decision {
    Admit(u32),
    /// It is of a group that has been training apart from ours.
    Merge(u32),
    Wait,
    /// It waits to displace an agent, and no attempt starts meanwhile.
    Challenge,
    /// It waits, and this machine's agent must give way.
    Displace(u32),
    /// It has lost its machine.
    SendAway,
    /// It has lost this machine to an agent whose admission number does not show that yet.
    Outrank(u32),
    Refuse(String),
    /// It belongs to another run, which is to take the job's name.
    BeginRun,
}

#[derive(Default)]
pub(super) struct Admission {
    /// The highest admission number given or seen.
    highest: u64,
    /// Candidates with processes, and when each counts as silent. No attempt starts before.
    busy: BTreeMap<StreamId, Instant>,
    /// Candidates that are about to displace an agent, likewise.
    challengers: BTreeMap<StreamId, Instant>,
    /// Candidates that carry another run.
    rivals: BTreeSet<StreamId>,
    /// Candidates that came after the end, and until when each waits for a rerun.
    latecomers: BTreeMap<StreamId, Instant>,
    /// Empty if there has been none since the last start.
    pub last_refusal: String,
}

impl Admission {
    /// A number above `seen` and above all before it.
    pub(super) fn next_number(&mut self, seen: u64) -> u64 {
        self.highest = self.highest.max(seen).saturating_add(1);
        self.highest
    }

    /// The number that an agent is admitted under: its own, or the next if it is new.
    pub(super) fn number_for(&mut self, hello: &Hello, is_new_here: bool) -> u64 {
        self.highest = self.highest.max(hello.admission);
        if is_new_here && hello.admission == 0 { self.next_number(0) } else { hello.admission }
    }

    /// Gives the number of the attempt's machines.
    pub(super) fn begin_attempt(&mut self, ledger: &Ledger) -> u64 {
        (self.busy, self.last_refusal) = (BTreeMap::new(), String::new());
        self.next_number(number_of_attempt(ledger).saturating_sub(1))
    }

    pub(super) fn busy_until(&self) -> Option<Instant> {
        self.busy.values().chain(self.challengers.values()).copied().max()
    }

    pub(super) fn latecomers_wait_until(&self) -> Option<Instant> {
        self.latecomers.values().copied().max()
    }

    /// Whether this candidate had been holding up the next attempt.
    pub(super) fn note_idle(&mut self, stream: StreamId) -> bool {
        self.busy.remove(&stream).is_some()
    }

    /// The same, for one that has ceased to be a candidate.
    pub(super) fn forget(&mut self, stream: StreamId) -> bool {
        self.rivals.remove(&stream);
        self.latecomers.remove(&stream);
        self.challengers.remove(&stream).is_some() | self.note_idle(stream)
    }

    pub(super) fn decide(
        &mut self,
        ctx: &mut Context,
        job: &JobState,
        machines: &Machines,
        candidate: &Candidate,
    ) -> Decision {
        let Candidate { hello, state, stream, .. } = candidate;
        self.challengers.remove(stream);
        if !state.stage.is_idle() {
            self.busy.insert(*stream, ctx.now + hello.lost_after);
        }
        let went_on = includes(job, machines, hello) && hello.ledger.attempts > job.ledger.attempts;
        if went_on && job.ledger.verdict.is_some() {
            // The run went on under another coordinator, so our verdict is not the job's.
            return if job.host.is_some() { Decision::Wait } else { Decision::BeginRun };
        }
        let host_trained =
            machines.get(0).is_some_and(|host| host.admission == number_of_attempt(&job.ledger));
        if went_on && job.host.is_some() && host_trained {
            // Only another leader can have started a later attempt than our host's.
            return Decision::Displace(0);
        }
        if let Some(machine) =
            recovery::machine_of_another_group(job, machines, hello).filter(|_| !state.leaving)
        {
            return Decision::Merge(machine);
        }
        if let Some(machine) = machine_of(machines, hello).filter(|_| !is_of_another_run(job, hello)) {
            return Decision::Admit(machine);
        }
        let objection = self.objection(ctx, job, machines, candidate);
        let decision = objection.unwrap_or_else(|| claim(ctx, job, machines, candidate));
        if matches!(decision, Decision::Challenge) {
            self.challengers.insert(*stream, ctx.now + hello.lost_after);
        }
        decision
    }

    /// Why a newcomer is not of this run, if it is not.
    fn objection(
        &mut self,
        ctx: &mut Context,
        job: &JobState,
        machines: &Machines,
        candidate: &Candidate,
    ) -> Option<Decision> {
        let (Candidate { hello, stream, .. }, finished) = (candidate, job.ledger.verdict.is_some());
        let deserted = machines.count(Mark::Active) == 0 && machines.count(Mark::Heard) > 0;
        if deserted && hello.ledger.run.is_none() {
            let since_the_end = ctx.now.saturating_duration_since(job.phase_since);
            if !never_had_verdict(job, machines, hello) {
                return Some(next_run(job, machines));
            }
            // One that is older than the end is no rerun's, and gets the verdict.
            if hello.age <= since_the_end {
                let window = since_the_end.clamp(*RERUN_WINDOW.start(), *RERUN_WINDOW.end());
                if ctx.now < *self.latecomers.entry(*stream).or_insert(ctx.now + window) {
                    return Some(Decision::Wait);
                }
                if !is_expected(job, machines, hello) {
                    let ago = text::duration(since_the_end);
                    return Some(Decision::Refuse(format!(
                        "the job ended {ago} ago without this machine, and none of its machines has started it again"
                    )));
                }
            }
        }
        if is_of_another_run(job, hello)
            || (finished && hello.ledger.run.is_some() && job.ledger.run.is_none())
        {
            // Of two runs, the live one has all its machines, or in the end has more of them.
            self.rivals.insert(*stream);
            let predates_end = job.ended_at.is_some_and(|end| candidate.born < end);
            let has_more = self.rivals.len() > machines.number_in(Group::Connected) as usize;
            let is_newer = match hello.machine.and_then(|machine| machines.get(machine)) {
                Some(holder) => candidate.born > holder.born,
                None => has_trained_since(ctx.now, job, hello),
            };
            let is_successor = is_newer && !candidate.state.leaving;
            return Some(match recovery::reconnects_end(job, machines) {
                // It is of a group that trained apart from the one that succeeded, or is on its way out.
                _ if job.ledger.has_succeeded() && (candidate.state.leaving || predates_end) => {
                    Decision::SendAway
                }
                _ if finished => next_run(job, machines),
                Some(end) if ctx.now < end => Decision::Wait,
                // It is newer than what we have of its machine, so it may be ours that are left over, and our host too.
                _ if is_successor && job.host.is_some() => Decision::Wait,
                // A host has taken up this run for good.
                Some(_) if job.host.is_none() && has_more => Decision::BeginRun,
                _ => Decision::SendAway,
            });
        }
        let difference = difference(&job.shape, &hello.shape)?;
        if finished || deserted {
            return Some(next_run(job, machines));
        }
        let who = hello.machine.map_or("a machine".into(), |machine| format!("machine {machine}"));
        self.last_refusal = format!("{who} was refused: {difference}");
        ctx.effects.push(Effect::Warn { job: job.name.clone(), text: self.last_refusal.clone() });
        Some(Decision::Refuse(difference))
    }
}

/// For a newcomer of this run: whether it may have its machine now.
fn claim(ctx: &mut Context, job: &JobState, machines: &Machines, candidate: &Candidate) -> Decision {
    let (Candidate { hello, state, stream, .. }, finished) = (candidate, job.ledger.verdict.is_some());
    // Where attempts do without some machines, one that was left out has not thereby been replaced.
    let was_left_out =
        job.shape.size.is_flexible() && hello.machine.is_some_and(|id| !job.ledger.members.has(id));
    // An attempt starts only when all agents are idle, so one with processes of an earlier attempt had been replaced.
    if !state.stage.is_idle() && state.attempt < job.ledger.attempt() && !was_left_out {
        return Decision::SendAway;
    }
    let Some(machine) = hello.machine.or_else(|| free_machine(ctx.now, job, machines, candidate.born)) else {
        return Decision::Wait;
    };
    let Some(agent) = machines.get(machine) else {
        let rival_may_come = job.recovered_at.is_some_and(|at| ctx.now < at + RIVAL_WINDOW);
        let is_only_for_the_verdict = finished && was_left_out;
        if !rival_may_come
            || is_only_for_the_verdict
            || !predates_attempt(job, machine, hello.admission, candidate.born)
        {
            return Decision::Admit(machine);
        }
        if matches!(state.stage, Stage::Training | Stage::Serving | Stage::Done) {
            // With its own ledger, so that the hello which waits here stays true.
            let cause = Failure::new(FailureKind::Lost, Some(machine), "the job went on without it");
            let stop = Want::Stop(Failure { attempt: state.attempt, ..cause });
            ctx.effects
                .push(Effect::Send(*stream, Order::to_unadmitted(0, hello.ledger.clone().into(), stop)));
        }
        return Decision::Wait;
    };
    let has_only_stood_by = state.attempt.is_none() && !hello.ledger.members.has(machine);
    let holds_parts = state.inventory.as_ref().is_some_and(|it| !it.held.is_empty());
    let is_only_a_stand_in = agent.was_given_id && agent.fresh;
    // Numbers that were given between attempts, to one that stood by or in another group may not be comparable.
    let is_incomparable =
        !is_of_an_attempt(hello.admission) || has_only_stood_by || hello.ledger.merges < job.ledger.merges;
    let is_holders_incomparable = !is_of_an_attempt(agent.admission)
        || (agent.state.attempt.is_none() && machines.slot(machine).is_none());
    let is_newer = match hello.admission {
        // One with no id is nobody's predecessor, and may have waited long for a place.
        0 if hello.machine.is_none() => true,
        0 => candidate.born >= agent.born,
        // Whoever was given this id has gone without training.
        _ if is_only_a_stand_in && agent.lost => true,
        // The one that was given its id has done nothing yet, and this one's disk would go with it.
        number if is_only_a_stand_in && holds_parts && number == number_of_attempt(&job.ledger) => true,
        _ if is_incomparable && !agent.lost && candidate.born < agent.born => false,
        _ if is_holders_incomparable && !agent.was_given_id && candidate.born > agent.born => true,
        // An id that was given out before the run was known may have an owner.
        number => (agent.lost || !agent.fresh || agent.was_given_id) && number > agent.admission,
    };
    // A replacement is born after the death of what it replaces.
    let may_be_alive = agent.stream.is_some() || (!agent.lost && Some(candidate.born) < agent.closed_at);
    if !is_newer || agent.predecessors.contains(&hello.incarnation) || (state.leaving && !agent.lost) {
        if hello.admission >= agent.admission { Decision::Outrank(machine) } else { Decision::SendAway }
    } else if job.is_host(machine) {
        Decision::Refuse("machine 0 hosts this coordinator, so that id is taken".into())
    } else if finished && (agent.stream.is_some() || agent.has_had_verdict()) {
        // This machine has had the verdict, so its next agent is a rerun's.
        next_run(job, machines)
    } else if may_be_alive && !agent.is_leaving() && candidate.is_unproven(&job.ledger) {
        // It may be a real replacement, so it is not refused.
        if ctx.now == candidate.since {
            let notice = format!(
                "machine {machine} has an agent that still answers, and with no token set no other may take \
                 its place; stop that agent, or give the job a token with PACELINE_TOKEN"
            );
            let directive = Directive { notice: Some(notice.into()), ..Directive::default() };
            ctx.effects.push(Effect::Send(*stream, directive));
        }
        Decision::Wait
    } else if agent.stream.is_some() && ctx.now < candidate.since + agent.heartbeat() / 2 {
        // A hello that was held up on the way makes its agent look young. If so, the end of its stream follows.
        Decision::Challenge
    } else if agent.stream.is_some() {
        Decision::Displace(machine)
    } else {
        Decision::Admit(machine)
    }
}

/// Whether an agent that is not admitted yet knows of a later attempt, which must not be started a second time.
pub(super) fn brings_news(job: &JobState, hello: &Hello, decision: &Decision) -> bool {
    let is_kept_out = match *decision {
        Decision::Displace(machine) => !job.is_host(machine),
        Decision::Wait | Decision::Challenge | Decision::SendAway | Decision::Outrank(_) => true,
        _ => false,
    };
    let (ours, theirs) = (&job.ledger, &hello.ledger);
    is_kept_out && ours.verdict.is_none() && ours.is_same_job_as(theirs) && theirs.attempts > ours.attempts
}

/// Tells an agent that it has lost its machine, and says whether it is kept on the line until its processes are gone.
pub(super) fn send_away(ctx: &mut Context, Candidate { hello, state, stream, .. }: &Candidate) -> bool {
    if state.stage.is_idle() {
        ctx.turn_away(*stream, Arc::default(), Want::GiveWay);
    } else {
        let order = Order::to_unadmitted(hello.admission, Arc::default(), Want::GiveWay);
        ctx.effects.push(Effect::Send(*stream, order));
    }
    !state.stage.is_idle()
}

/// Whether this agent is known to be part of the job's run.
pub(super) fn includes(job: &JobState, machines: &Machines, hello: &Hello) -> bool {
    machine_of(machines, hello).is_some() || job.ledger.is_same_job_as(&hello.ledger)
}

/// Whether an agent was there before the latest attempt, and was not in it.
/// Either it missed the start, or it was replaced and its successor has yet to find us.
pub(super) fn predates_attempt(job: &JobState, machine: u32, admission: u64, born: Instant) -> bool {
    let is_older = match admission {
        0 => job.ledger.members.has(machine) && job.recovered_attempt.is_some_and(|began| born < began),
        number => number < number_of_attempt(&job.ledger),
    };
    is_older && !job.is_host(machine)
}

/// What every machine of an attempt is given: above all that any coordinator gave out before.
fn number_of_attempt(ledger: &Ledger) -> u64 {
    u64::from(ledger.attempts) << 32
}

fn is_of_an_attempt(number: u64) -> bool {
    number as u32 == 0
}

fn machine_of(machines: &Machines, hello: &Hello) -> Option<u32> {
    let is_its =
        |machine: &u32| machines.get(*machine).is_some_and(|agent| agent.incarnation == hello.incarnation);
    match hello.machine {
        Some(machine) => Some(machine).filter(is_its),
        // One that missed the order with its id comes back without it, perhaps before its old stream has ended.
        None => (0..machines.len()).find(is_its),
    }
}

fn is_of_another_run(job: &JobState, hello: &Hello) -> bool {
    job.ledger.run.and(hello.ledger.run).is_some() && !job.ledger.is_same_job_as(&hello.ledger)
}

/// Whether an agent's latest attempt began after the one that we have taken up.
fn has_trained_since(now: Instant, job: &JobState, hello: &Hello) -> bool {
    let latest = hello.ledger.account.spans.last();
    let began = latest.and_then(|span| now.checked_sub(hello.age.saturating_sub(span.started)));
    job.recovered_attempt.is_some() && began > job.recovered_attempt
}

/// For an agent of the next run, which begins once this one's agents have gone.
fn next_run(job: &JobState, machines: &Machines) -> Decision {
    if job.host.is_some() || machines.number_in(Group::Connected) > 0 {
        Decision::Wait
    } else {
        Decision::BeginRun
    }
}

/// Such a pod may come long after the others have ended, and must not do their work again.
fn never_had_verdict(job: &JobState, machines: &Machines, hello: &Hello) -> bool {
    let Some(machine) = hello.machine.filter(|_| job.shape == hello.shape && job.ledger.verdict.is_some())
    else {
        return false;
    };
    let may_run_alone =
        job.shape.size.is_flexible() && (job.ledger.has_succeeded() || !job.ledger.members.has(machine));
    !machines.get(machine).is_some_and(Agent::has_had_verdict)
        && (may_run_alone || is_expected(job, machines, hello))
}

/// Whether we saw this machine's pod go between its part in a success and its exit, so that it was bound to be replaced.
fn is_expected(job: &JobState, machines: &Machines, hello: &Hello) -> bool {
    job.ledger.has_succeeded()
        && hello.machine.is_some_and(|id| job.ledger.members.has(id) && machines.get(id).is_some())
}

/// An id for an agent that has none. One that may only be redialing keeps its own.
fn free_machine(now: Instant, job: &JobState, machines: &Machines, born: Instant) -> Option<u32> {
    // After a recovery, an id that we never heard of probably has an owner who is on the way.
    let have_all_come = job.recovered_at.is_none_or(|at| now >= at + limits::RECONNECT_WINDOW);
    let unconnected = machines.group(Group::Unconnected);
    let mut ids = unconnected.iter().copied().filter(|&id| !job.is_host(id));
    let free = ids.clone().find(|&id| machines.get(id).map_or(have_all_come, |agent| agent.lost));
    // A replacement is born after the death of what it replaces.
    let is_replaced = |id: &u32| machines.get(*id).is_none_or(|agent| Some(born) > agent.closed_at);
    free.or(ids.next().filter(|id| unconnected.len() == 1 && is_replaced(id)))
}

/// How a machine's shape differs from the job's, with both values.
fn difference(job: &Shape, machine: &Shape) -> Option<String> {
    let differs = |name: &str, ours: Option<&String>, theirs: Option<&String>| {
        let show = |value: Option<&String>| value.map_or("unset".into(), String::clone);
        (ours != theirs)
            .then(|| format!("{name} is {} on this machine and {} in the job", show(theirs), show(ours)))
    };
    let [ours, theirs] =
        [job.size, machine.size].map(|size| [size.range(), size.step.to_string(), size.spares.to_string()]);
    let sizes = ["--machines", "--machines-step", "--spares"].into_iter().zip(ours.iter().zip(&theirs));
    let size = sizes.filter_map(|(name, (ours, theirs))| differs(name, Some(ours), Some(theirs)));
    let names =
        job.settings.keys().chain(machine.settings.keys().filter(|name| !job.settings.contains_key(*name)));
    let settings = names.filter_map(|name| differs(name, job.settings.get(name), machine.settings.get(name)));
    Some(size.chain(settings).collect::<Vec<_>>().join("; ")).filter(|all| !all.is_empty())
}
