//! Bounds that both sides know. docs/security.md lists them for users.

use std::time::Duration;

pub const MACHINES: u32 = 32_768;
/// Trainers on one machine, and services on one machine.
pub const PROCESSES: u32 = 512;
pub const JOB_NAME_BYTES: usize = 253;
pub const NODE_NAME_BYTES: usize = 253;
pub const REPORT_BYTES: usize = 1 << 20;
/// A roster, or the status of the largest job.
pub const REPLY_BYTES: usize = 64 << 20;
/// Longer durations are cut to this, so that adding one to a clock cannot overflow.
pub const DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
pub const MIN_LOST_AFTER: Duration = Duration::from_millis(100);

pub const LINE_BYTES: usize = 1024;
pub const DETAIL_BYTES: usize = 8192;
pub const LAST_LINE_BYTES: usize = 100;
pub const GPUS: usize = 64;
/// Of one machine or one rank.
pub const SAMPLES: usize = 16;
pub const FINDINGS: usize = 16;
pub const CLUES: usize = 48;
pub const FEATURES: usize = 24;
pub const REMARKS: usize = 8;
pub const FAILURES: usize = 8;
/// Of one run, in a report or in the history.
pub const ATTEMPTS: usize = 1000;
pub const INCIDENTS: usize = 256;
pub const SUSPECTS: usize = 64;
pub const MERGED_RUNS: usize = 16;
pub const FRAMES: usize = 64;
/// Of one rank's process groups, and of the collectives in each.
pub const GROUPS: usize = 100;
pub const COLLECTIVES: usize = 8;
/// In one heartbeat.
pub const TIMINGS: usize = 8;
pub const STRAGGLERS: usize = 64;
pub const WAITING_LISTED: usize = 64;
/// Of the saves, and of the holdings, in one report.
pub const CHECKPOINTS: usize = 16;
/// That one job's checkpoints are copied between.
pub const DISKS: u32 = 1024;

/// How long a finished leader stays for machines that have not heard the verdict.
pub const LINGER: Duration = Duration::from_secs(120);
/// Cluster DNS serves a stale answer for 30 s. After this long, every live agent has found its way.
pub const RECONNECT_WINDOW: Duration = Duration::from_secs(45);

/// The least that `--hang-timeout auto` waits for a job that may be at work.
pub const BUSY_HANG_TIMEOUT: Duration = Duration::from_secs(1800);

/// Five heartbeats fit in the silence that makes a machine lost.
pub fn heartbeat_interval(lost_after: Duration) -> Duration {
    (lost_after / 5).min(Duration::from_secs(2))
}
