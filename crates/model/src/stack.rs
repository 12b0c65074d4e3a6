//! Where one process is, when the job is looked at.

use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stacks {
    pub stack_request: u64,
    pub stacks: Vec<Stack>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stack {
    pub role: String,
    pub rank: u32,
    /// Why the process cannot answer, such as being stopped. Empty if it can.
    pub condition: String,
    /// Innermost first.
    pub frames: Vec<String>,
    pub presence: Presence,
    pub activity: Activity,
    /// Those of the loader's worker that it waits for.
    pub worker_frames: Vec<String>,
    pub groups: Vec<Group>,
    /// Its processes are known to have used no CPU, disk or network since the last look.
    pub is_idle: bool,
    /// The same but for the CPU, which a wait for a GPU keeps busy.
    pub is_quiet: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    /// It has only a stack to show.
    #[default]
    Unknown,
    Answered,
    /// Its Python runs no other thread, so its counters may be stale.
    Silent,
    /// Its counters are final.
    Exited,
    /// A collective raised, and `open` has the last few of each group.
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    #[default]
    Unknown,
    Loading,
    Evaluating,
    Saving,
    Compiling,
    Debugging,
}

/// A process group, as one member sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Group {
    /// A hash of its name and its members.
    pub id: u64,
    pub size: u32,
    /// The number of the last collective that this rank has entered.
    pub entered: u64,
    /// If not, there is only that counter, and `open` is empty.
    pub is_recorded: bool,
    pub is_gloo: bool,
    /// It has had no point-to-point or coalesced operation, so its members' numbers must agree.
    pub is_plain: bool,
    /// A send or a receive of this rank has not ended.
    pub is_exchanging: bool,
    /// The first that has not ended.
    pub open: Vec<Collective>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Collective {
    pub number: u64,
    pub name: String,
    /// Such as "1024 Float". It is empty for a barrier.
    pub size: String,
    /// On this rank, something else has always followed the collective before it.
    pub is_unusual: bool,
}
