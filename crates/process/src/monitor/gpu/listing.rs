//! What nvidia-smi is asked, and what its answer means. Only values that NVIDIA lists mean anything.

use paceline_model::{Gpu, Throttling, limits};

const FIELDS: &str = "index,utilization.gpu,memory.used,memory.total,ecc.errors.uncorrected.volatile.total,uuid,clocks_throttle_reasons.active";
const RECOVERY_FIELD: &str = "gpu_recovery_action";
const RECOVERY_ACTIONS: [&str; 4] = ["Reset", "Reboot", "Drain P2P", "Drain and Reset"];
const NEEDS_RESET: &str = "GPU requires reset";
/// What is said in place of a GPU that is gone, or of one of its readings.
const GONE: [&str; 3] = ["Unable to determine the device handle", "GPU is lost", NO_DEVICES];
pub(super) const NO_DEVICES: &str = "No devices were found";
/// NVML's bits for each reason. The hardware's own slowdown comes with either of the first two.
const THROTTLING: [(u64, Throttling); 3] =
    [(0x20 | 0x40, Throttling::Thermal), (0x08 | 0x80, Throttling::PowerBrake), (0x04, Throttling::PowerCap)];

pub(super) fn command(asks_for_recovery: bool) -> [String; 3] {
    let more = if asks_for_recovery { format!(",{RECOVERY_FIELD}") } else { String::new() };
    ["nvidia-smi".into(), format!("--query-gpu={FIELDS}{more}"), "--format=csv,noheader,nounits".into()]
}

pub(super) fn refuses_recovery(output: &str) -> bool {
    output.contains(RECOVERY_FIELD)
}

pub(super) struct Row {
    pub gpu: Gpu,
    uuid: String,
    /// What follows "GPU 0".
    pub fault: Option<String>,
}

pub(super) struct Listing<'a> {
    /// This job's GPUs.
    pub rows: Vec<Row>,
    pub has_any: bool,
    /// The first line that is about no GPU.
    pub complaint: Option<&'a str>,
    /// A line says that a GPU is gone, and that may be one of this job's.
    pub says_gone: bool,
}

impl<'a> Listing<'a> {
    pub(super) fn parse(output: &'a str, visible: Option<&str>) -> Self {
        let lines = || output.lines().map(str::trim).filter(|line| !line.is_empty());
        let (mut rows, others) = (Vec::from_iter(lines().filter_map(row).take(limits::GPUS)), || {
            lines().filter(|line| row(line).is_none())
        });
        let has_any = !rows.is_empty();
        let entries =
            visible.map(|list| Vec::from_iter(list.split(',').map(str::trim).filter(|it| !it.is_empty())));
        let names = |entry: &str, row: &Row| {
            entry.parse() == Ok(row.gpu.index) || (entry.starts_with("GPU-") && row.uuid.starts_with(entry))
        };
        rows.retain(|row| {
            entries.as_ref().is_none_or(|entries| entries.iter().any(|entry| names(entry, row)))
        });
        let is_unlisted = |entry: &&str| {
            (entry.parse::<u32>().is_ok() || entry.starts_with("GPU-"))
                && !rows.iter().any(|row| names(entry, row))
        };
        let may_be_ours = entries.is_none_or(|entries| entries.iter().any(is_unlisted));
        let says_gone = may_be_ours && others().any(|line| GONE.iter().any(|words| line.contains(words)));
        Self { rows, has_any, complaint: others().next(), says_gone }
    }
}

/// A reading that the GPU does not offer is such as `[N/A]`.
fn row(line: &str) -> Option<Row> {
    let fields = Vec::from_iter(line.split(',').map(str::trim));
    let (&[index, busy, used, total, errors], rest) = fields.split_first_chunk()?;
    let [uuid, reasons, action] = [0, 1, 2].map(|place| rest.get(place).copied().unwrap_or_default());
    let bytes = |mebibytes: &str| mebibytes.parse::<u64>().ok()?.checked_mul(1 << 20);
    let reasons = reasons.strip_prefix("0x").and_then(|bits| u64::from_str_radix(bits, 16).ok()).unwrap_or(0);
    let gpu = Gpu {
        index: index.parse().ok()?,
        utilization_percent: busy.parse::<u32>().ok().map(|percent| percent.min(100)),
        memory_used_bytes: bytes(used),
        memory_total_bytes: bytes(total),
        uncorrected_errors: errors.parse().ok(),
        throttling: THROTTLING.iter().find(|(bits, _)| reasons & bits != 0).map(|(_, reason)| *reason),
    };
    let action = RECOVERY_ACTIONS.into_iter().find(|known| known.eq_ignore_ascii_case(action));
    let fault = match action.or(line.contains(NEEDS_RESET).then_some("Reset")) {
        _ if GONE.iter().any(|words| line.contains(words)) => Some("is gone".into()),
        action => action.map(|action| format!("asks for a recovery action: {action}")),
    };
    Some(Row { gpu, uuid: uuid.into(), fault })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readings_that_are_not_offered_are_absent_and_a_lost_gpu_is_a_complaint() {
        let lost = "Unable to determine the device handle for GPU2: 0000:3B:00.0: Unknown Error";
        let first = "0, 97, 61440, 81559, 2, GPU-a, 0x0000000000000048, None";
        let output = format!("{first}\n1, [N/A], 0, 15360, [Not Supported], GPU-b, [N/A], [N/A]\n\n{lost}\n");
        let Listing { rows, complaint, .. } = Listing::parse(&output, None);
        let first = Gpu {
            index: 0,
            utilization_percent: Some(97),
            memory_used_bytes: Some(60 << 30),
            memory_total_bytes: Some(81559 << 20),
            uncorrected_errors: Some(2),
            throttling: Some(Throttling::Thermal),
        };
        let second = Gpu {
            index: 1,
            memory_used_bytes: Some(0),
            memory_total_bytes: Some(15 << 30),
            ..Gpu::default()
        };
        assert_eq!(
            (Vec::from_iter(rows.iter().map(|row| row.gpu)), complaint),
            (vec![first, second], Some(lost))
        );
    }
}
