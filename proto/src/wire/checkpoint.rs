use paceline_model::checkpoint::{
    Basis, Copying, Damage, DiskTask, Folder, Holding, Inventory, Numbers, Restore, Restored, Resume, Save,
    SaveId, Source, Unreadable,
};
use paceline_model::limits;

use super::{Malformed, at_most, line, narrowed, parsed};
use crate::v1;

const RUNS: usize = 1024;
const PATH_BYTES: usize = 4096;
const PEERS: usize = 8;

impl From<SaveId> for v1::SaveId {
    fn from(SaveId { generation, attempt, count, run, branch }: SaveId) -> Self {
        Self { generation, attempt, count, run, branch: branch.into() }
    }
}

impl From<v1::SaveId> for SaveId {
    fn from(v1::SaveId { generation, attempt, count, run, branch }: v1::SaveId) -> Self {
        Self { generation, attempt, count, run, branch: branch as u16 }
    }
}

impl From<Unreadable> for v1::Unreadable {
    fn from(Unreadable { places, series, is_missing }: Unreadable) -> Self {
        Self { places: places.into(), series, is_missing }
    }
}

impl From<v1::Unreadable> for Unreadable {
    fn from(v1::Unreadable { places, series, is_missing }: v1::Unreadable) -> Self {
        Self { places: places.try_into().unwrap_or_default(), series, is_missing }
    }
}

impl From<Resume> for v1::Resume {
    fn from(Resume { basis, step, rank, replica }: Resume) -> Self {
        Self { step, rank, basis: basis as u32, replica }
    }
}

impl From<v1::Resume> for Resume {
    fn from(v1::Resume { step, rank, basis, replica }: v1::Resume) -> Self {
        let basis = [Basis::Framework, Basis::OwnFile].into_iter().find(|it| *it as u32 == basis);
        Self { basis: basis.unwrap_or_default(), step, rank, replica }
    }
}

fn runs(numbers: &Numbers) -> Vec<v1::Run> {
    numbers.runs().take(RUNS).map(|run| v1::Run { first: run.start, count: run.end - run.start }).collect()
}

fn numbers(runs: &[v1::Run], below: u32) -> Numbers {
    Numbers::of_runs(
        runs.iter().take(RUNS).map(|run| run.first..run.first.saturating_add(run.count).min(below)),
    )
}

impl From<&Holding> for v1::Holding {
    fn from(it: &Holding) -> Self {
        let Holding { id, step, total, is_sharded, .. } = *it;
        Self { id: Some(id.into()), step, parts: runs(&it.parts), total, is_sharded }
    }
}

impl From<&v1::Holding> for Holding {
    fn from(it: &v1::Holding) -> Self {
        let (id, total) = (it.id.unwrap_or_default().into(), it.total.min(limits::DISKS));
        Self { id, step: it.step, parts: numbers(&it.parts, total), total, is_sharded: it.is_sharded }
    }
}

impl From<&Inventory> for v1::Inventory {
    fn from(it: &Inventory) -> Self {
        let save = |save: &Save| v1::Save {
            id: Some(save.id.into()),
            step: save.step,
            at: save.at,
            series: save.series,
            unfinished: runs(&save.unfinished),
            returned: runs(&save.returned),
            ranks: save.ranks,
            is_proven: save.is_proven,
            is_spread: save.is_spread,
            is_alone: save.is_alone,
        };
        Self {
            for_attempt: it.for_attempt,
            folder: it.folder.map(|Folder { disk, port, copies, has_bucket }| v1::Folder {
                disk,
                port: port.into(),
                copies,
                has_bucket,
            }),
            saves: it.saves.iter().map(save).collect(),
            held: it.held.iter().map(Into::into).collect(),
            unchanged: it.unchanged.as_ref().map(Into::into),
            uploaded: it.uploaded.iter().flatten().map(Into::into).collect(),
            knows_bucket: it.uploaded.is_some(),
            damaged: it.damage.map(|damage| damage.id.into()),
            has_earlier: it.damage.is_some_and(|damage| damage.has_earlier),
            is_reset: it.is_reset,
            cannot_copy: it.cannot_copy,
            restored: it.restored.map(|restored| restored.round),
            pinned: it.pinned.map(Into::into),
            failing_upload: it.upload_trouble.as_ref().map(|(id, _)| (*id).into()),
            upload_trouble: it.upload_trouble.as_ref().map(|(_, why)| line(why)).unwrap_or_default(),
            snapshot_trouble: it.snapshot_trouble.as_deref().map(line),
            resume_path: it.resume_path.clone().filter(|it| it.len() <= PATH_BYTES),
            found_damage: it.restored.is_some_and(|restored| restored.is_damaged),
        }
    }
}

impl TryFrom<v1::Inventory> for Inventory {
    type Error = Malformed;

    fn try_from(it: v1::Inventory) -> Result<Self, Malformed> {
        let save = |save: &v1::Save| Save {
            id: save.id.unwrap_or_default().into(),
            step: save.step,
            at: save.at,
            series: save.series,
            unfinished: numbers(&save.unfinished, u32::MAX),
            returned: numbers(&save.returned, u32::MAX),
            ranks: save.ranks,
            is_proven: save.is_proven,
            is_spread: save.is_spread,
            is_alone: save.is_alone,
        };
        let holdings = |all: &[v1::Holding]| all.iter().take(limits::CHECKPOINTS).map(Into::into).collect();
        let folder = |v1::Folder { disk, port, copies, has_bucket }| {
            Ok(Folder { disk, port: narrowed(port, "port")?, copies: copies.min(limits::DISKS), has_bucket })
        };
        Ok(Self {
            for_attempt: it.for_attempt,
            folder: it.folder.map(folder).transpose()?,
            saves: it.saves.iter().take(limits::CHECKPOINTS).map(save).collect(),
            held: holdings(&it.held),
            unchanged: it.unchanged.as_ref().map(Into::into),
            uploaded: it.knows_bucket.then(|| holdings(&it.uploaded)),
            damage: it.damaged.map(|id| Damage { id: id.into(), has_earlier: it.has_earlier }),
            is_reset: it.is_reset,
            cannot_copy: it.cannot_copy,
            pinned: it.pinned.map(Into::into),
            upload_trouble: it.failing_upload.map(|id| (id.into(), line(&it.upload_trouble))),
            snapshot_trouble: it.snapshot_trouble.as_deref().map(line),
            resume_path: it.resume_path.clone().filter(|it| it.len() <= PATH_BYTES),
            restored: it.restored.map(|round| Restored { round, is_damaged: it.found_damage }),
        })
    }
}

impl From<&Source> for v1::Source {
    fn from(it: &Source) -> Self {
        let peers = it.peers.iter().map(ToString::to_string).collect();
        Self { part: it.part, peers, is_in_bucket: it.is_in_bucket, stand_in: it.stand_in.map(Into::into) }
    }
}

fn sources(all: &[v1::Source]) -> Result<Vec<Source>, Malformed> {
    let source = |it: &v1::Source| {
        let peers = it.peers.iter().take(PEERS).map(|peer| parsed(peer, "source's address"));
        Ok(Source {
            part: it.part,
            peers: peers.collect::<Result<_, _>>()?,
            is_in_bucket: it.is_in_bucket,
            stand_in: it.stand_in.map(Into::into),
        })
    };
    all.iter().take(limits::DISKS as usize).map(source).collect()
}

impl From<&DiskTask> for v1::order::Duty {
    fn from(disk_task: &DiskTask) -> Self {
        match disk_task {
            DiskTask::Restore(it) => Self::Restore(v1::Restore {
                round: it.round,
                choice: it.choice.map(|(id, _)| id.into()),
                step: it.choice.map_or(0, |(_, step)| step),
                before: Some(it.before.into()),
                acts: it.acts,
                sources: it.sources.iter().map(Into::into).collect(),
                part: it.part,
                disks: it.disks,
                holds: it.holds,
                is_partial: it.is_partial,
            }),
            DiskTask::Copy(it) => Self::Copying(v1::Copying {
                fetch: it.fetch.as_ref().map(|(id, _)| (*id).into()),
                sources: it.fetch.iter().flat_map(|(_, sources)| sources).map(Into::into).collect(),
                upload: it.upload.as_ref().map(|(id, _)| (*id).into()),
                upload_parts: it.upload.iter().flat_map(|(_, parts)| parts).copied().collect(),
                safe: it.safe.iter().copied().map(Into::into).collect(),
                pinned: it.pinned.map(Into::into),
                wanted: it.wanted.iter().copied().map(Into::into).collect(),
            }),
        }
    }
}

impl TryFrom<v1::order::Duty> for DiskTask {
    type Error = Malformed;

    fn try_from(disk_task: v1::order::Duty) -> Result<Self, Malformed> {
        Ok(match disk_task {
            v1::order::Duty::Restore(it) => Self::Restore(Restore {
                round: it.round,
                choice: it.choice.map(|id| (id.into(), it.step)),
                before: it.before.unwrap_or_default().into(),
                acts: it.acts,
                sources: sources(&it.sources)?,
                part: it.part,
                disks: at_most(it.disks, limits::MACHINES, "the number of disks")?,
                holds: it.holds,
                is_partial: it.is_partial,
            }),
            v1::order::Duty::Copying(mut it) => {
                it.upload_parts.truncate(limits::DISKS as usize);
                Self::Copy(Copying {
                    fetch: it.fetch.map(Into::into).zip(Some(sources(&it.sources)?)),
                    upload: it.upload.map(|id| (id.into(), it.upload_parts)),
                    safe: it.safe.into_iter().take(limits::CHECKPOINTS).map(Into::into).collect(),
                    pinned: it.pinned.map(Into::into),
                    wanted: it.wanted.into_iter().take(limits::CHECKPOINTS).map(Into::into).collect(),
                })
            }
        })
    }
}
