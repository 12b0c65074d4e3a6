//! What to ask nvidia-smi, and how to read its answer.

use paceline_model::{Gpu, limits};

pub(crate) const COMMAND: [&str; 3] = [
    "nvidia-smi",
    "--query-gpu=index,utilization.gpu,memory.used,memory.total,ecc.errors.uncorrected.volatile.total",
    "--format=csv,noheader,nounits",
];

/// The GPUs, and the first line that is about none. One that has fallen off the bus gets such a line.
pub(crate) fn parse(output: &str) -> (Vec<Gpu>, Option<&str>) {
    let lines = || output.lines().map(str::trim).filter(|line| !line.is_empty());
    (lines().filter_map(gpu).take(limits::GPUS).collect(), lines().find(|line| gpu(line).is_none()))
}

/// A reading that the GPU does not offer is such as `[N/A]`.
fn gpu(line: &str) -> Option<Gpu> {
    let fields: Vec<_> = line.split(',').map(|field| field.trim().parse::<u64>().ok()).collect();
    let &[index, busy, used, total, uncorrected_errors] = fields.as_slice() else { return None };
    let bytes = |mebibytes: Option<u64>| mebibytes?.checked_mul(1 << 20);
    Some(Gpu {
        index: index?.try_into().ok()?,
        utilization_percent: busy.map(|percent| percent.min(100) as u32),
        memory_used_bytes: bytes(used),
        memory_total_bytes: bytes(total),
        uncorrected_errors,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readings_that_are_not_offered_are_absent_and_a_lost_gpu_is_a_complaint() {
        let lost = "Unable to determine the device handle for GPU2: 0000:3B:00.0: Unknown Error";
        let output = format!("0, 97, 61440, 81559, 2\n1, [N/A], 0, 15360, [Not Supported]\n\n{lost}\n");
        let (gpus, complaint) = parse(&output);
        let first = Gpu {
            index: 0,
            utilization_percent: Some(97),
            memory_used_bytes: Some(60 << 30),
            memory_total_bytes: Some(81559 << 20),
            uncorrected_errors: Some(2),
        };
        let second = Gpu {
            index: 1,
            memory_used_bytes: Some(0),
            memory_total_bytes: Some(15 << 30),
            ..Gpu::default()
        };
        assert_eq!((gpus, complaint), (vec![first, second], Some(lost)));
    }
}
