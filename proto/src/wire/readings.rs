use paceline_model::samples::{CPU, CPU_THROTTLED, MEMORY, RESIDENT, SHM};
use paceline_model::{
    Concern, ConcernKind, Fetched, Footprint, Gpu, Health, Memory, Process, Readings, Samples, Throttling,
    Usage, Warmth, limits, text,
};

use super::{Malformed, PROCESSES, byte, duration, line, micros, name, narrowed, parsed};
use crate::v1;

impl From<Readings> for v1::Vitals {
    fn from(readings: Readings) -> Self {
        let gpu = |gpu: Gpu| v1::Gpu {
            index: gpu.index,
            utilization_percent: gpu.utilization_percent,
            memory_used: gpu.memory_used_bytes,
            memory_total: gpu.memory_total_bytes,
            uncorrected_errors: gpu.uncorrected_errors,
            throttling: gpu.throttling.map_or("", Throttling::name).into(),
        };
        let Health { mut samples, gpus, gpu_fault, mut findings } = readings.health;
        let mut take = |kind| findings.extract_if(.., |finding| finding.kind == kind).next();
        let (gpu_error, output_blocked) = (take(ConcernKind::Gpu), take(ConcernKind::OutputBlocked));
        let finding = |Concern { kind, text }| v1::Finding { kind: kind.name().into(), text };
        Self {
            address: readings.address.map(|address| address.to_string()),
            store_port: readings.store_port.into(),
            service_port: readings.service_port.into(),
            probe_port: readings.probe_port.into(),
            processes: readings.processes.into_iter().map(Into::into).collect(),
            memory: samples.take_space(MEMORY).map(Into::into),
            running_for: micros(readings.running_for),
            uptime: Some(micros(readings.uptime)),
            training: Some(readings.training.into()),
            gpu_fault,
            quiet_for: readings.quiet_for.map(micros),
            first_progress_after: readings.first_progress_after.map(micros),
            throttled_permille: samples.take(CPU_THROTTLED).map(thousandths),
            shm: samples.take_space(SHM).map(Into::into),
            gpus: gpus.into_iter().map(gpu).collect(),
            gpu_error: gpu_error.map(|finding| finding.text),
            fetched: readings
                .fetched
                .map(|Fetched { bytes, total_bytes }| v1::Fetched { bytes, total_bytes }),
            output_blocked: output_blocked.is_some(),
            samples: sent(samples),
            findings: findings.into_iter().map(finding).collect(),
        }
    }
}

impl TryFrom<v1::Vitals> for Readings {
    type Error = Malformed;

    fn try_from(readings: v1::Vitals) -> Result<Self, Malformed> {
        let gpu = |gpu: &v1::Gpu| Gpu {
            index: gpu.index,
            utilization_percent: gpu.utilization_percent.map(|percent| percent.min(100)),
            memory_used_bytes: gpu.memory_used,
            memory_total_bytes: gpu.memory_total,
            uncorrected_errors: gpu.uncorrected_errors,
            throttling: Throttling::ALL.iter().copied().find(|known| known.name() == gpu.throttling),
        };
        let finding = |v1::Finding { kind, text }: &v1::Finding| Concern {
            kind: ConcernKind::ALL
                .iter()
                .copied()
                .find(|known| known.name() == kind)
                .unwrap_or(ConcernKind::Other),
            text: line(text),
        };
        let gpu_error = readings.gpu_error.map(|text| Concern { kind: ConcernKind::Gpu, text: line(&text) });
        let findings = gpu_error.into_iter().chain(readings.output_blocked.then(Concern::output_blocked));
        Ok(Self {
            address: readings.address.map(|address| parsed(&address, "address")).transpose()?,
            store_port: narrowed(readings.store_port, "port")?,
            probe_port: narrowed(readings.probe_port, "port")?,
            service_port: narrowed(readings.service_port, "port")?,
            processes: readings
                .processes
                .iter()
                .take(PROCESSES)
                .map(Process::try_from)
                .collect::<Result<_, _>>()?,
            running_for: duration(readings.running_for),
            uptime: duration(readings.uptime.unwrap_or_default()),
            training: readings.training.unwrap_or_default().into(),
            quiet_for: readings.quiet_for.map(duration),
            first_progress_after: readings.first_progress_after.map(duration),
            fetched: readings
                .fetched
                .map(|v1::Fetched { bytes, total_bytes }| Fetched { bytes, total_bytes }),
            health: Health {
                samples: received(&readings.samples)
                    .with_space(MEMORY, readings.memory.map(Into::into))
                    .with_space(SHM, readings.shm.map(Into::into))
                    .with(
                        CPU_THROTTLED,
                        readings.throttled_permille.map(|share| from_thousandths(share.min(1000))),
                    ),
                gpus: readings.gpus.iter().take(limits::GPUS).map(gpu).collect(),
                gpu_fault: readings.gpu_fault.as_deref().map(line),
                findings: findings
                    .chain(readings.findings.iter().take(limits::FINDINGS).map(finding))
                    .collect(),
            },
        })
    }
}

impl From<Process> for v1::Process {
    fn from(process: Process) -> Self {
        let mut samples = process.usage.samples;
        Self {
            role: process.role,
            rank: process.rank,
            pid: process.pid,
            exit_code: process.exit_code.map(u32::from),
            signal: process.signal.map(u32::from),
            millicores: samples.take(CPU).map(thousandths),
            memory: samples.take(RESIDENT).map(|bytes| bytes as u64),
            samples: sent(samples),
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
                samples: received(&process.samples)
                    .with(CPU, process.millicores.map(from_thousandths))
                    .with(RESIDENT, process.memory.map(|bytes| bytes as f64)),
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

fn thousandths(value: f64) -> u32 {
    (value * 1000.0).round() as u32
}

fn from_thousandths(value: u32) -> f64 {
    f64::from(value) / 1000.0
}

fn sent(samples: Samples) -> Vec<v1::Sample> {
    samples.into_iter().map(|(name, value)| v1::Sample { name: name.into(), value }).collect()
}

fn received(sent: &[v1::Sample]) -> Samples {
    let mut samples = Samples::default();
    samples.extend(sent.iter().take(limits::SAMPLES).map(|sample| (name(&sample.name).into(), sample.value)));
    samples
}

impl From<Memory> for v1::Memory {
    fn from(Memory { used, limit }: Memory) -> Self {
        Self { used, limit, shm: 0 }
    }
}

impl From<Footprint> for v1::Memory {
    fn from(Footprint { memory, shm }: Footprint) -> Self {
        Self { shm, ..memory.into() }
    }
}

impl From<v1::Memory> for Footprint {
    fn from(memory: v1::Memory) -> Self {
        Self { shm: memory.shm, memory: memory.into() }
    }
}

impl From<v1::Memory> for Memory {
    fn from(v1::Memory { used, limit, .. }: v1::Memory) -> Self {
        Self { used, limit }
    }
}
