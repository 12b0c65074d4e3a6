use paceline_model::{Activity, Collective, Group, Presence, Stack, Stacks, limits};

use super::{PROCESSES, line, name};
use crate::v1;

const PRESENCES: [(Presence, v1::Presence); 4] = [
    (Presence::Answered, v1::Presence::Answered),
    (Presence::Silent, v1::Presence::Silent),
    (Presence::Exited, v1::Presence::Exited),
    (Presence::Failed, v1::Presence::Failed),
];

const ACTIVITIES: [(Activity, v1::Activity); 5] = [
    (Activity::Loading, v1::Activity::Loading),
    (Activity::Evaluating, v1::Activity::Evaluating),
    (Activity::Saving, v1::Activity::Saving),
    (Activity::Compiling, v1::Activity::Compiling),
    (Activity::Debugging, v1::Activity::Debugging),
];

fn sent<A: PartialEq, B: Copy + Into<i32>>(pairs: &[(A, B)], value: A) -> i32 {
    pairs.iter().find(|(ours, _)| *ours == value).map_or(0, |(_, theirs)| (*theirs).into())
}

fn received<A: Copy + Default, B: PartialEq>(pairs: &[(A, B)], value: B) -> A {
    pairs.iter().find(|(_, theirs)| *theirs == value).map_or_else(A::default, |(ours, _)| *ours)
}

impl From<Stacks> for v1::Stacks {
    fn from(Stacks { stack_request, stacks }: Stacks) -> Self {
        let stack = |stack: Stack| v1::Stack {
            role: stack.role,
            rank: stack.rank,
            condition: stack.condition,
            frames: stack.frames,
            presence: sent(&PRESENCES, stack.presence),
            activity: sent(&ACTIVITIES, stack.activity),
            worker_frames: stack.worker_frames,
            groups: stack.groups.into_iter().map(Into::into).collect(),
            is_idle: stack.is_idle,
            is_quiet: stack.is_quiet,
        };
        Self { survey: stack_request, stacks: stacks.into_iter().map(stack).collect() }
    }
}

impl From<v1::Stacks> for Stacks {
    fn from(stacks: v1::Stacks) -> Self {
        let frames =
            |frames: &[String]| frames.iter().take(limits::FRAMES).map(|frame| line(frame)).collect();
        let stack = |stack: &v1::Stack| Stack {
            role: name(&stack.role),
            rank: stack.rank,
            condition: line(&stack.condition),
            frames: frames(&stack.frames),
            presence: received(&PRESENCES, stack.presence()),
            activity: received(&ACTIVITIES, stack.activity()),
            worker_frames: frames(&stack.worker_frames),
            groups: stack.groups.iter().take(limits::GROUPS).map(Into::into).collect(),
            is_idle: stack.is_idle,
            is_quiet: stack.is_quiet,
        };
        Self {
            stack_request: stacks.survey,
            stacks: stacks.stacks.iter().take(PROCESSES).map(stack).collect(),
        }
    }
}

impl From<Group> for v1::Group {
    fn from(Group { id, size, entered, is_recorded, is_gloo, is_plain, is_exchanging, open }: Group) -> Self {
        let collective =
            |Collective { number, name, size, is_unusual }| v1::Collective { number, name, size, is_unusual };
        Self {
            id,
            size,
            entered,
            is_recorded,
            is_gloo,
            is_plain,
            is_exchanging,
            open: open.into_iter().map(collective).collect(),
        }
    }
}

impl From<&v1::Group> for Group {
    fn from(
        &v1::Group { id, size, entered, is_recorded, is_gloo, is_plain, is_exchanging, ref open }: &v1::Group,
    ) -> Self {
        let collective = |it: &v1::Collective| Collective {
            number: it.number,
            name: name(&it.name),
            size: name(&it.size),
            is_unusual: it.is_unusual,
        };
        let open = open.iter().take(limits::COLLECTIVES).map(collective).collect();
        Self { id, size, entered, is_recorded, is_gloo, is_plain, is_exchanging, open }
    }
}
