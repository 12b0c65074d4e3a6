//! Judges this job's GPUs, against what they were when the agent first saw them.

use std::collections::BTreeMap;

use paceline_model::{Gpu, text};

use super::listing::{Listing, NO_DEVICES};

/// Less than any CUDA context that has done work holds.
const HELD_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(super) struct Record {
    /// By index.
    first: BTreeMap<u32, Gpu>,
    latest: Vec<Gpu>,
    fault: Option<String>,
}

impl Record {
    pub(super) fn take(&mut self, Listing { rows, has_any, says_gone, complaint }: Listing) {
        self.latest = rows.iter().map(|row| row.gpu).collect();
        // Output that we do not understand changes nothing.
        if !has_any && !says_gone {
            return;
        }
        self.latest.iter().for_each(|gpu| _ = self.first.entry(gpu.index).or_insert(*gpu));
        let is_listed = |index: &&u32| self.latest.iter().any(|gpu| gpu.index == **index);
        let gone =
            self.first.keys().find(|index| !is_listed(index)).map(|index| format!("GPU {index} is gone"));
        let own = rows.iter().find_map(|row| Some(format!("GPU {} {}", row.gpu.index, row.fault.as_ref()?)));
        let errors = self.latest.iter().find_map(|gpu| {
            let new = gpu.uncorrected_errors?.checked_sub(self.first.get(&gpu.index)?.uncorrected_errors?)?;
            (new > 0).then(|| {
                format!("GPU {} has {}", gpu.index, text::counted(new, "new uncorrected memory error"))
            })
        });
        // A machine that has never shown a GPU need not have one.
        let unnamed = (says_gone && complaint != Some(NO_DEVICES)).then(|| "a GPU is gone".into());
        self.fault = gone.or(unnamed).or(own).or(errors);
    }

    pub(super) fn forget_readings(&mut self) {
        self.latest.clear();
    }

    pub(super) fn gpus(&self) -> Vec<Gpu> {
        self.latest.clone()
    }

    pub(super) fn fault(&self) -> Option<String> {
        self.fault.clone()
    }

    /// In words, if a GPU has more memory in use than before the first attempt.
    pub(super) fn held_memory(&self) -> Option<String> {
        self.latest.iter().find_map(|gpu| {
            let held = gpu.memory_used_bytes?.checked_sub(self.first.get(&gpu.index)?.memory_used_bytes?)?;
            (held > HELD_BYTES).then(|| format!("GPU {} still has {} in use", gpu.index, text::bytes(held)))
        })
    }

    /// It is probably another job's.
    pub(super) fn accept_memory(&mut self) {
        for gpu in &self.latest {
            self.first.entry(gpu.index).and_modify(|first| first.memory_used_bytes = gpu.memory_used_bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "0, 0, 5, 100, 3, GPU-aa, 0x0, None";
    const SECOND: &str = "1, 0, 5, 100, 0, GPU-bb, 0x0, None";

    #[test]
    fn only_this_jobs_gpus_are_judged_and_only_on_what_nvidia_lists() {
        let lost = "Unable to determine the device handle for GPU1: 0000:3B:00.0: GPU is lost";
        for (second, fault) in [
            (SECOND, None),
            ("1, 0, 5, 100, 0, GPU-bb, 0x0, Meditate", None),
            ("1, [N/A], [N/A], [N/A], [N/A], GPU-bb, [N/A], [N/A]", None),
            ("1, 0, 5, 100, 2, GPU-bb, 0x0, None", Some("GPU 1 has 2 new uncorrected memory errors")),
            (
                "1, 0, 5, 100, 0, GPU-bb, 0x0, Drain and Reset",
                Some("GPU 1 asks for a recovery action: Drain and Reset"),
            ),
            (
                "1, [GPU requires reset], 5, 100, 0, GPU-bb, 0x0, [N/A]",
                Some("GPU 1 asks for a recovery action: Reset"),
            ),
            (lost, Some("GPU 1 is gone")),
            ("", Some("GPU 1 is gone")),
        ] {
            for (visible, is_ours) in [
                (None, true),
                (Some("0,1"), true),
                (Some("GPU-b"), true),
                (Some("0"), false),
                (Some(""), false),
            ] {
                let mut record = Record::default();
                [SECOND, second]
                    .iter()
                    .for_each(|row| record.take(Listing::parse(&format!("{FIRST}\n{row}"), visible)));
                assert_eq!(
                    record.fault().as_deref(),
                    fault.filter(|_| is_ours),
                    "{second:?} with {visible:?}"
                );
            }
        }
    }

    #[test]
    fn unknown_output_is_healthy_and_so_is_a_machine_with_no_gpu() {
        for (outputs, fault) in [
            ([FIRST, "Segmentation fault"], None),
            (["No devices were found"; 2], None),
            ([FIRST, "No devices were found"], Some("GPU 0 is gone")),
        ] {
            let mut record = Record::default();
            outputs.iter().for_each(|output| record.take(Listing::parse(output, None)));
            assert_eq!(record.fault().as_deref(), fault);
        }
    }
}
