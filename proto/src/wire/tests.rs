use std::time::Duration;

use paceline_model::checkpoint::*;
use paceline_model::samples::{CPU, CPU_THROTTLED, Gauge, MEMORY, RESIDENT, SHM};
use paceline_model::saving::*;
use paceline_model::*;
use prost::Message;

use crate::v1;

const LOSS: Gauge = Gauge { name: "loss", help: "" };

fn failure() -> Failure {
    let failure = Failure::new(FailureKind::Killed, Some(1), "killed").with_detail("a\nb").with_hint("c");
    Failure { role: Some("trainer".into()), rank: Some(3), signal: Some(9), ..failure }
        .during(2, Duration::from_micros(1500))
}

const SAVE: SaveId = SaveId { generation: 1, attempt: 2, count: 3, run: 4, branch: 5 };

fn inventory() -> Inventory {
    let holding =
        Holding { id: SAVE, step: 5, parts: [0, 2].into_iter().collect(), total: 3, is_sharded: true };
    let (unfinished, returned) = ([1].into_iter().collect(), [2, 3].into_iter().collect());
    Inventory {
        resume_path: Some("last.pt".into()),
        for_attempt: Some(1),
        folder: Some(Folder { disk: 2, port: 3, copies: 4, has_bucket: true }),
        saves: vec![Save {
            is_alone: true,
            id: SAVE,
            step: 5,
            at: -6,
            series: 7,
            unfinished,
            returned,
            ranks: 8,
            is_proven: true,
            is_spread: true,
        }],
        held: vec![holding.clone()],
        unchanged: Some(holding.clone()),
        uploaded: Some(vec![holding]),
        damage: Some(Damage { id: SAVE, has_earlier: true }),
        is_reset: true,
        cannot_copy: true,
        pinned: Some(SAVE),
        upload_trouble: Some((SAVE, "u".into())),
        snapshot_trouble: Some("s".into()),
        restored: Some(Restored { round: 9, is_damaged: true }),
    }
}

fn disk_task(want: &Want) -> DiskTask {
    let sources = vec![Source {
        part: 1,
        peers: vec!["10.0.0.1:2".parse().unwrap()],
        is_in_bucket: true,
        stand_in: Some(SaveId::default()),
    }];
    match want {
        Want::Wait => DiskTask::Restore(Restore {
            round: 1,
            choice: Some((SAVE, 2)),
            before: SAVE,
            acts: true,
            sources,
            part: 3,
            disks: 4,
            holds: true,
            is_partial: true,
        }),
        _ => DiskTask::Copy(Copying {
            fetch: Some((SAVE, sources)),
            upload: Some((SAVE, vec![1])),
            safe: vec![SAVE],
            pinned: Some(SAVE),
            wanted: vec![SaveId::default()],
        }),
    }
}

fn ledger() -> Ledger {
    let [first, second, third, fourth, fifth, sixth, seventh] =
        [1, 2, 3, 4, 5, 6, 7].map(Duration::from_secs);
    Ledger {
        run: Some(RunId(7)),
        attempts: 3,
        open: true,
        spent: 1,
        restarts: 2,
        quick_failures: 4,
        members: [0, 4, 2].into_iter().collect(),
        streaks: vec![Streak { machine: 1, incarnation: 2, count: 3 }],
        merges: 5,
        checkpoints: Lineage {
            generation: 2,
            rejected: Some(SAVE),
            partial_step: Some(3),
            failed_trial: Some(4),
        },
        remarks: vec!["r".into()],
        findings: vec![paceline_model::Finding {
            kind: paceline_model::FindingKind::BadLoss,
            text: "t".into(),
        }],
        pauses: Pauses { longest: first, longest_busy: second, hang_step: Some(3), doublings: 4 },
        replacements: vec![Replacement { slot: Some(1), incarnation: 2, was_in_vain: true }],
        merged_runs: vec![RunId(6)],
        failures: vec![failure()],
        verdict: Some(Verdict::fatal(failure())),
        account: Account {
            spans: vec![Span {
                saves_killed: 2,
                repeats_batches: true,
                attempt: 2,
                started: first,
                first_progress: Some(second),
                ended: Some(third),
                first_step: Some(4),
                last_step: Some(5),
                steps_redone: 6,
                bad_loss_step: Some(7),
            }],
            waited: fourth,
            earlier_starting: fifth,
            earlier_running: sixth,
            earlier_steps_redone: 8,
            highest_step: 9,
            failures: [(FailureKind::Hang, 2)].into(),
            finished: Some(seventh),
        },
    }
}

fn report() -> Report {
    let seconds = Duration::from_secs;
    let hello = Hello {
        job: "j".into(),
        machine: Some(1),
        incarnation: 5,
        admission: 6,
        trainers: 2,
        role: 7,
        lost_after: seconds(10),
        shape: Shape {
            size: Size { least: 2, most: 4, step: 2, spares: 1 },
            needs_roster: true,
            settings: [("a".into(), "b".into())].into(),
        },
        policy: Policy {
            max_restarts: 3,
            refill_after: seconds(1),
            join_timeout: seconds(2),
            return_timeout: Some(seconds(30)),
            hang_timeout: HangTimeout::After(seconds(3)),
            replaces_stragglers: true,
            save_every: SaveEvery::Interval(seconds(7)),
            asks_for_copies: true,
            startup_timeout: seconds(4),
            last_call: seconds(5),
            set_aside_after: Some(6),
        },
        ledger: ledger(),
        host_memory: Some(paceline_model::Footprint { memory: Memory { used: 1, limit: None }, shm: 0 }),
        node: Some("gpu-7".into()),
        host_node: Some("gpu-1".into()),
        age: seconds(9),
        silence: seconds(2),
    };
    let stack = Stack {
        role: "trainer".into(),
        rank: 1,
        condition: "stopped".into(),
        frames: vec!["f".into()],
        presence: Presence::Silent,
        activity: Activity::Saving,
        worker_frames: vec!["w".into()],
        is_idle: true,
        is_quiet: true,
        groups: vec![Group {
            id: 1,
            size: 2,
            entered: 3,
            is_recorded: true,
            is_gloo: false,
            is_plain: true,
            is_exchanging: true,
            open: vec![Collective { number: 4, name: "n".into(), size: "s".into(), is_unusual: true }],
        }],
    };
    let [lower_quartile, median, upper_quartile, data, cpu_wait] = [1, 2, 3, 4, 5].map(seconds);
    let steps = Steps {
        first: 1,
        first_after: seconds(2),
        latest: 3,
        latest_ago: seconds(4),
        total: Some(5),
        is_relative: true,
        is_named: true,
        time: Some(seconds(6)),
    };
    let timings = vec![Timing {
        rank: 6,
        lower_quartile,
        median,
        upper_quartile,
        data,
        cpu_wait,
        between_steps: seconds(9),
        page_faults: 10,
        writes: true,
        is_on_gpu: true,
        is_timed_on_gpu: true,
    }];
    let [memory_used_bytes, memory_total_bytes, uncorrected_errors] = [1, 2, 3].map(Some);
    let gpu = Gpu {
        index: 4,
        utilization_percent: Some(5),
        memory_used_bytes,
        memory_total_bytes,
        uncorrected_errors,
        throttling: Some(Throttling::Thermal),
    };
    let piece = Piece { role: "r".into(), rank: 1, skipped: 2, text: "t\n".into(), next: 3, has_more: true };
    Report {
        excerpt: Some(
            (4, Excerpt { attempts: vec![5], pieces: vec![piece], error: Some("e".into()) }).into(),
        ),
        hello: Some(hello.into()),
        state: State {
            stage: Stage::Serving,
            repeats_batches: true,
            listens: true,
            answer: Some(Answer { call: 1, reply: Reply::Ready { next: 2, ranks: 3, world: 4 } }),
            inventory: Some(inventory().into()),
            resumes: vec![[(1, 2), (3, 0)].map(|(step, rank)| Resume {
                basis: paceline_model::checkpoint::Basis::OwnFile,
                step,
                rank,
                replica: 7,
            })],
            attempt: Some(2),
            cause: Some(failure()),
            unfit: Some(failure().into()),
            needs_slot: true,
            can_deliver: true,
            serves: true,
            reads: facts::Reads::AnyPart,
            sizes: Some(Sizes { least: 1, multiple: 8 }),
            slot: Some(1),
            probed: Some(Probed {
                peer: Peer { machine: 2, address: "[::1]:9".parse().unwrap() },
                error: Some("e".into()),
            }),
            ..State::default()
        },
        readings: Readings {
            uptime: Duration::from_secs(7),
            fetched: Some(Fetched { bytes: 1, total_bytes: 2 }),
            address: "::1".parse().ok(),
            store_port: 1,
            service_port: 2,
            probe_port: 3,
            processes: vec![Process {
                role: "server".into(),
                rank: 1,
                pid: 9,
                exit_code: Some(0),
                signal: None,
                usage: Usage {
                    samples: Samples::default()
                        .with(CPU, Some(1.234))
                        .with(RESIDENT, Some(2.0))
                        .with(LOSS, Some(-0.5)),
                    listening: Some(false),
                    condition: Some("c".into()),
                },
                quiet_for: Some(seconds(8)),
                last_line: "l".into(),
                warmth: Some(Warmth::Parked),
            }],
            running_for: seconds(5),
            quiet_for: Some(seconds(6)),
            first_progress_after: Some(seconds(7)),
            training: Training {
                expects_steps: true,
                steps: Some(steps),
                idle_for: Some(seconds(7)),
                bad_loss_step: Some(8),
                timings,
                clues: vec![paceline_model::Clue {
                    kind: paceline_model::FindingKind::SameData,
                    rank: 1,
                    step: 2,
                    place: "p".into(),
                    digests: Some(paceline_model::Digests { alike: 3, unlike: 4 }),
                }],
                features: vec![paceline_model::Feature { name: "n".into(), why_off: Some("w".into()) }],
                saves: Some(SaveTimes {
                    took: seconds(1),
                    is_measured: true,
                    unsaved_for: seconds(2),
                    covered_permille: 990,
                }),
            },
            health: Health {
                samples: Samples::default()
                    .with_space(MEMORY, Some(Memory { used: 3, limit: Some(4) }))
                    .with_space(SHM, Some(Memory { used: 6, limit: Some(7) }))
                    .with(CPU_THROTTLED, Some(0.005))
                    .with(LOSS, Some(8.0)),
                gpus: vec![gpu],
                gpu_fault: Some("g".into()),
                findings: vec![
                    Concern { kind: ConcernKind::Gpu, text: "e".into() },
                    Concern::output_blocked(),
                    Concern { kind: ConcernKind::Shm, text: "s".into() },
                ],
            },
        },
        stacks: Some(Stacks { stack_request: 1, stacks: vec![stack] }),
    }
}

fn directives() -> Vec<Directive> {
    let peer = "10.0.0.1:30050".parse().unwrap();
    let assignment = Assignment {
        resume_path: Some("last.pt".into()),
        attempt: 2,
        slot: 1,
        machines: 2,
        first_rank: 3,
        world_size: 4,
        role_first_rank: 1,
        role_size: 2,
        max_restarts: 5,
        address: "10.0.0.2".parse().unwrap(),
        store: "[::1]:9".parse().unwrap(),
        roster: [peer, peer].into(),
    };
    let carrying =
        [Want::Start(assignment), Want::Save(failure()), Want::Stop(failure()), Want::Refuse("no".into())];
    let bare = [Want::Wait, Want::CarryOn, Want::Finish, Want::Dismiss, Want::GiveWay];
    let directive = |want| Directive {
        order: Some(
            Order {
                writes_report: true,
                is_delivering: true,
                all_serve: true,
                slot: Some(2),
                probe: Some(Peer { machine: 3, address: peer }),
                admission: 8,
                machine: 1,
                ledger: ledger().into(),
                disk_task: Some(disk_task(&want).into()),
                call: Some(SaveRequest { id: 1, purpose: Purpose::Stop, decision: Decision::At(2) }),
                want,
            }
            .into(),
        ),
        waiting: Waiting { first: vec![1], count: 2 },
        stack_request: Some(3),
        notice: Some("note".into()),
        age: Duration::from_secs(4),
        stalled_after: Some(Duration::ZERO),
        log_query: Some(
            (
                5,
                LogQuery {
                    machine: Some(1),
                    attempt: Some(2),
                    rank: Some(3),
                    service: true,
                    offsets: vec![4],
                },
            )
                .into(),
        ),
        host_memory: Some(paceline_model::Footprint { memory: Memory { used: 1, limit: Some(2) }, shm: 3 }),
        host_node: Some("gpu-1".into()),
        topic: Some(paceline_model::Topic::Stall),
    };
    carrying.into_iter().chain(bare).map(directive).chain([Directive::default()]).collect()
}

#[test]
fn messages_survive_the_wire() {
    assert_eq!(Report::try_from(v1::Report::from(report())), Ok(report()));
    for directive in directives() {
        assert_eq!(Directive::try_from(v1::Directive::from(directive.clone())), Ok(directive));
    }
}

#[test]
fn another_protocol_is_named_with_both_releases() {
    let mut report = v1::Report::from(report());
    let hello = report.hello.as_mut().unwrap();
    (hello.protocol, hello.release) = (2, "9.9.9".into());
    report.state = None;
    let error = Report::try_from(report).unwrap_err().to_string();
    assert!(error.contains("(release 9.9.9) speaks protocol 2") && error.contains("speaks protocol 1"));
}

#[test]
fn fields_from_a_newer_release_are_passed_over() {
    let mut bytes = v1::Report::from(report()).encode_to_vec();
    prost::encoding::string::encode(999, &"from the future".into(), &mut bytes);
    assert_eq!(Report::try_from(v1::Report::decode(&*bytes).unwrap()), Ok(report()));
}

#[test]
fn a_reading_that_has_a_field_is_not_sent_by_name() {
    let sent = v1::Report::from(report()).vitals.unwrap();
    let (memory, shm) = (sent.memory.unwrap(), sent.shm.unwrap());
    assert_eq!((memory.used, memory.limit, shm.used, sent.throttled_permille), (3, Some(4), 6, Some(5)));
    assert_eq!((sent.processes[0].millicores, sent.processes[0].memory), (Some(1234), Some(2)));
    assert_eq!((sent.gpu_error(), sent.output_blocked), ("e", true));
    assert_eq!([sent.samples.len(), sent.processes[0].samples.len(), sent.findings.len()], [1; 3]);
}

#[test]
fn every_kind_survives() {
    for &kind in FailureKind::ALL {
        let sent = v1::Failure::from(failure().of_kind(kind));
        assert_eq!((sent.exact_kind, Failure::try_from(sent)), (0, Ok(failure().of_kind(kind))));
    }
}

#[test]
fn the_releases_exact_kind_is_heeded_and_an_unknown_kind_is_taken_as_other() {
    let read = |kind, exact_kind| {
        Failure::try_from(v1::Failure { kind, exact_kind, ..failure().permanent().into() })
    };
    assert_eq!(
        read(v1::FailureKind::Exited.into(), v1::FailureKind::BadOutput.into()),
        Ok(failure().of_kind(FailureKind::BadOutput).permanent())
    );
    assert_eq!(read(999, 0), Ok(failure().of_kind(FailureKind::Other).permanent()));
    let account = v1::Account { failures: [(998, 1), (999, 2)].into(), ..Default::default() };
    assert_eq!(Account::from(account).failures, [(FailureKind::Other, 3)].into());
}

#[test]
fn damaged_messages_are_refused_or_come_out_within_bounds() {
    let mut rng = fastrand::Rng::with_seed(2);
    let mut damage = |mut bytes: Vec<u8>| {
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        bytes
    };
    let start = v1::Directive::from(directives().remove(0)).encode_to_vec();
    let report = v1::Report::from(report()).encode_to_vec();
    let mut accepted = 0;
    for _ in 0..20_000 {
        if let Ok(Ok(report)) = v1::Report::decode(&*damage(report.clone())).map(Report::try_from) {
            accepted += 1;
            assert!(report.hello.is_none_or(|hello| hello.machine < Some(hello.shape.size.pods())));
            assert!(report.state.cause.is_none_or(|cause| !cause.headline().contains(char::is_control)));
        }
        if let Ok(Ok(directive)) = v1::Directive::decode(&*damage(start.clone())).map(Directive::try_from)
            && let Some(Want::Start(assignment)) = directive.order.map(|order| order.want)
        {
            assert!(assignment.slot < assignment.machines && assignment.first_rank <= assignment.world_size);
        }
    }
    assert!(accepted > 100);
}
