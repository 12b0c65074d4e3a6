use super::{Malformed, PROCESSES, byte, duration, line, micros, name, narrowed, parsed};
use crate::{Fetched, Gpu, Health, Memory, Process, Usage, Vitals, Warmth, limits, text, v1};

impl From<Vitals> for v1::Vitals {
    fn from(vitals: Vitals) -> Self {
        let gpu = |gpu: Gpu| v1::Gpu {
            index: gpu.index,
            utilization_percent: gpu.utilization_percent,
            memory_used: gpu.memory_used_bytes,
            memory_total: gpu.memory_total_bytes,
            uncorrected_errors: gpu.uncorrected_errors,
        };
        Self {
            address: vitals.address.map(|address| address.to_string()),
            store_port: vitals.store_port.into(),
            service_port: vitals.service_port.into(),
            probe_port: vitals.probe_port.into(),
            processes: vitals.processes.into_iter().map(Into::into).collect(),
            memory: vitals.memory.map(Into::into),
            running_for: micros(vitals.running_for),
            quiet_for: vitals.quiet_for.map(micros),
            first_progress_after: vitals.first_progress_after.map(micros),
            throttled_permille: vitals.health.throttled,
            shm: vitals.health.shm.map(Into::into),
            gpus: vitals.health.gpus.into_iter().map(gpu).collect(),
            gpu_error: vitals.health.gpu_error,
            fetched: vitals.fetched.map(|Fetched { bytes, total_bytes }| v1::Fetched { bytes, total_bytes }),
            output_blocked: vitals.health.is_output_blocked,
        }
    }
}

impl TryFrom<v1::Vitals> for Vitals {
    type Error = Malformed;

    fn try_from(vitals: v1::Vitals) -> Result<Self, Malformed> {
        let gpu = |gpu: &v1::Gpu| Gpu {
            index: gpu.index,
            utilization_percent: gpu.utilization_percent.map(|percent| percent.min(100)),
            memory_used_bytes: gpu.memory_used,
            memory_total_bytes: gpu.memory_total,
            uncorrected_errors: gpu.uncorrected_errors,
        };
        Ok(Self {
            address: vitals.address.map(|address| parsed(&address, "address")).transpose()?,
            store_port: narrowed(vitals.store_port, "port")?,
            probe_port: narrowed(vitals.probe_port, "port")?,
            service_port: narrowed(vitals.service_port, "port")?,
            processes: vitals
                .processes
                .iter()
                .take(PROCESSES)
                .map(Process::try_from)
                .collect::<Result<_, _>>()?,
            memory: vitals.memory.map(Into::into),
            running_for: duration(vitals.running_for),
            quiet_for: vitals.quiet_for.map(duration),
            first_progress_after: vitals.first_progress_after.map(duration),
            fetched: vitals.fetched.map(|v1::Fetched { bytes, total_bytes }| Fetched { bytes, total_bytes }),
            health: Health {
                throttled: vitals.throttled_permille.map(|share| share.min(1000)),
                shm: vitals.shm.map(Into::into),
                gpus: vitals.gpus.iter().take(limits::GPUS).map(gpu).collect(),
                gpu_error: vitals.gpu_error.as_deref().map(line),
                is_output_blocked: vitals.output_blocked,
            },
        })
    }
}

impl From<Process> for v1::Process {
    fn from(process: Process) -> Self {
        Self {
            role: process.role,
            rank: process.rank,
            pid: process.pid,
            exit_code: process.exit_code.map(u32::from),
            signal: process.signal.map(u32::from),
            millicores: process.usage.millicores,
            memory: process.usage.memory,
            listening: process.usage.listening,
            condition: process.usage.condition,
            quiet_for: process.quiet_for.map(micros),
            last_line: process.last_line,
            warmth: match process.warmth {
                None => v1::Warmth::Unspecified,
                Some(Warmth::Warming) => v1::Warmth::Warming,
                Some(Warmth::Parked) => v1::Warmth::Parked,
            }
            .into(),
        }
    }
}

impl TryFrom<&v1::Process> for Process {
    type Error = Malformed;

    fn try_from(process: &v1::Process) -> Result<Self, Malformed> {
        Ok(Self {
            role: name(&process.role),
            rank: process.rank,
            pid: process.pid,
            exit_code: byte(process.exit_code, "exit code")?,
            signal: byte(process.signal, "signal")?,
            usage: Usage {
                millicores: process.millicores,
                memory: process.memory,
                listening: process.listening,
                condition: process.condition.as_deref().map(name),
            },
            quiet_for: process.quiet_for.map(duration),
            last_line: text::line(&process.last_line, limits::LAST_LINE_BYTES),
            warmth: match process.warmth() {
                v1::Warmth::Unspecified => None,
                v1::Warmth::Warming => Some(Warmth::Warming),
                v1::Warmth::Parked => Some(Warmth::Parked),
            },
        })
    }
}

impl From<Memory> for v1::Memory {
    fn from(Memory { used, limit }: Memory) -> Self {
        Self { used, limit }
    }
}

impl From<v1::Memory> for Memory {
    fn from(v1::Memory { used, limit }: v1::Memory) -> Self {
        Self { used, limit }
    }
}
