use paceline_model::checkpoint::Lineage;
use paceline_model::{
    Account, Failure, Finding, FindingKind, Ledger, Members, Replacement, RunId, Span, Streak, Verdict,
    limits,
};

use super::{Malformed, at_most, duration, failure, line, micros, narrowed};
use crate::v1;

impl From<Ledger> for v1::Ledger {
    fn from(ledger: Ledger) -> Self {
        Self {
            run: ledger.run.map(|run| run.0),
            attempts: ledger.attempts,
            open: ledger.open,
            spent: ledger.spent,
            restarts: ledger.restarts,
            quick_failures: ledger.quick_failures,
            failures: ledger.failures.into_iter().map(Into::into).collect(),
            account: Some(ledger.account.into()),
            lineup: ledger
                .members
                .0
                .iter()
                .map(|run| v1::Machines { first: run.start, count: run.len() as u32 })
                .collect(),
            strikes: ledger
                .streaks
                .iter()
                .map(|&Streak { machine, incarnation, count }| v1::Strikes { machine, incarnation, count })
                .collect(),
            merges: ledger.merges,
            merged_runs: ledger.merged_runs.iter().map(|run| run.0).collect(),
            pauses: Some(ledger.pauses.into()),
            generation: ledger.checkpoints.generation,
            rejected: ledger.checkpoints.rejected.map(Into::into),
            partial_step: ledger.checkpoints.partial_step,
            failed_trial: ledger.checkpoints.failed_trial,
            remarks: ledger.remarks,
            findings: ledger
                .findings
                .into_iter()
                .map(|Finding { kind, text }| v1::Finding { kind: kind.name().into(), text })
                .collect(),
            replacements: ledger
                .replacements
                .iter()
                .map(|&Replacement { slot, incarnation, was_in_vain }| v1::Replacement {
                    slot,
                    incarnation,
                    was_in_vain,
                })
                .collect(),
            verdict: ledger.verdict.map(|verdict| v1::Verdict {
                exit_code: verdict.exit_code.into(),
                reason: verdict.reason,
                cause: verdict.cause.map(Into::into),
            }),
        }
    }
}

impl TryFrom<v1::Ledger> for Ledger {
    type Error = Malformed;

    fn try_from(ledger: v1::Ledger) -> Result<Self, Malformed> {
        if ledger.run.is_some() != (ledger.attempts > 0) || (ledger.open && ledger.run.is_none()) {
            return Err(Malformed::Field("ledger"));
        }
        let oldest = ledger.failures.len().saturating_sub(limits::FAILURES);
        let failures = ledger.failures.into_iter().skip(oldest).map(Failure::try_from);
        Ok(Self {
            run: ledger.run.map(RunId),
            attempts: at_most(ledger.attempts, u32::MAX / 2, "the number of attempts")?,
            open: ledger.open,
            spent: ledger.spent,
            restarts: ledger.restarts,
            quick_failures: ledger.quick_failures,
            failures: failures.collect::<Result<_, _>>()?,
            account: ledger.account.unwrap_or_default().into(),
            members: members(&ledger.lineup)?,
            streaks: ledger
                .strikes
                .iter()
                .take(limits::SUSPECTS)
                .map(|&v1::Strikes { machine, incarnation, count }| Streak { machine, incarnation, count })
                .collect(),
            merges: ledger.merges,
            merged_runs: ledger.merged_runs.into_iter().take(limits::MERGED_RUNS).map(RunId).collect(),
            pauses: ledger.pauses.unwrap_or_default().into(),
            checkpoints: Lineage {
                generation: ledger.generation,
                rejected: ledger.rejected.map(Into::into),
                partial_step: ledger.partial_step,
                failed_trial: ledger.failed_trial,
            },
            remarks: ledger.remarks.iter().take(limits::REMARKS).map(|it| line(it)).collect(),
            findings: ledger.findings.iter().take(limits::FINDINGS).map(finding).collect(),
            replacements: ledger
                .replacements
                .iter()
                .take(limits::SUSPECTS)
                .map(|&v1::Replacement { slot, incarnation, was_in_vain }| Replacement {
                    slot,
                    incarnation,
                    was_in_vain,
                })
                .collect(),
            verdict: ledger.verdict.map(Verdict::try_from).transpose()?,
        })
    }
}

fn finding(v1::Finding { kind, text }: &v1::Finding) -> Finding {
    Finding { kind: FindingKind::from_name(kind).unwrap_or(FindingKind::Other), text: line(text) }
}

fn members(runs: &[v1::Machines]) -> Result<Members, Malformed> {
    let size = runs.iter().fold(0, |size: u32, run| size.saturating_add(run.count));
    at_most(size, limits::MACHINES, "the number of machines")?;
    let run = |run: &v1::Machines| {
        Ok(at_most(run.first, limits::MACHINES, "the machine id")?..run.first + run.count)
    };
    runs.iter().filter(|run| run.count > 0).map(run).collect::<Result<_, _>>().map(Members)
}

impl TryFrom<v1::Verdict> for Verdict {
    type Error = Malformed;

    fn try_from(verdict: v1::Verdict) -> Result<Self, Malformed> {
        Ok(Self {
            exit_code: narrowed(verdict.exit_code, "exit code")?,
            reason: line(&verdict.reason),
            cause: verdict.cause.map(Failure::try_from).transpose()?,
        })
    }
}

impl From<Account> for v1::Account {
    fn from(account: Account) -> Self {
        let span = |span: Span| v1::Span {
            attempt: span.attempt,
            started: micros(span.started),
            first_progress: span.first_progress.map(micros),
            ended: span.ended.map(micros),
            saves_killed: span.saves_killed,
            repeats_batches: span.repeats_batches,
            first_step: span.first_step,
            last_step: span.last_step,
            steps_redone: span.steps_redone,
            bad_loss_step: span.bad_loss_step,
        };
        Self {
            spans: account.spans.into_iter().map(span).collect(),
            waited: micros(account.waited),
            earlier_starting: micros(account.earlier_starting),
            earlier_running: micros(account.earlier_running),
            failures: account
                .failures
                .into_iter()
                .map(|(kind, count)| (failure::number(kind), count))
                .collect(),
            finished: account.finished.map(micros),
            earlier_steps_redone: account.earlier_steps_redone,
            highest_step: account.highest_step,
        }
    }
}

impl From<v1::Account> for Account {
    fn from(account: v1::Account) -> Self {
        let span = |span: &v1::Span| Span {
            attempt: span.attempt,
            started: duration(span.started),
            first_progress: span.first_progress.map(duration),
            ended: span.ended.map(duration),
            saves_killed: span.saves_killed,
            repeats_batches: span.repeats_batches,
            first_step: span.first_step,
            last_step: span.last_step,
            steps_redone: span.steps_redone,
            bad_loss_step: span.bad_loss_step,
        };
        let oldest = account.spans.len().saturating_sub(limits::FAILURES + 1);
        Self {
            spans: account.spans.iter().skip(oldest).map(span).collect(),
            waited: duration(account.waited),
            earlier_starting: duration(account.earlier_starting),
            earlier_running: duration(account.earlier_running),
            failures: failure::counts(account.failures),
            finished: account.finished.map(duration),
            earlier_steps_redone: account.earlier_steps_redone,
            highest_step: account.highest_step,
        }
    }
}
