use paceline_model::Collective;

use super::*;

const COLLECTIVE: &[&str] =
    &["/usr/lib/python3/torch/distributed/distributed_c10d.py:9 in all_reduce", "train.py:20 in main"];

fn analyse(stacks: &[(&str, &str, &[&str])], unanswered: &[u32]) -> Analysis {
    let mut groups = Look::default();
    for (rank, (role, condition, frames)) in (0..).zip(stacks) {
        let frames = frames.iter().map(|frame| frame.to_string()).collect();
        groups.add(
            rank / 2,
            Stack {
                role: role.to_string(),
                rank,
                condition: condition.to_string(),
                frames,
                ..Stack::default()
            },
        );
    }
    groups.analyse(unanswered)
}

#[test]
fn the_rank_outside_the_collective_is_the_odd_one_even_in_a_tie() {
    let found = analyse(&[("trainer", "", COLLECTIVE), ("trainer", "", &["train.py:7 in load"])], &[]);
    assert_eq!(
        found.summary,
        "trainer rank 1 (machine 0) is at train.py:7 in load; the other trainers are at train.py:20 in main"
    );
    assert_eq!((found.machine, found.process), (Some(0), Some(("trainer".into(), 1))));
}

#[test]
fn the_minority_is_odd_when_nothing_else_tells() {
    let (many, few): (&[&str], &[&str]) = (&["a.py:1 in f"], &["a.py:2 in f"]);
    let found = analyse(&[("trainer", "", many), ("trainer", "", many), ("trainer", "", few)], &[]);
    assert_eq!((found.machine, found.process), (Some(1), Some(("trainer".into(), 2))));
    assert_eq!(
        found.detail,
        "trainer rank 2 (machine 1):\n    a.py:2 in f\ntrainer ranks 0 and 1 (machine 0):\n    a.py:1 in f\n"
    );
}

#[test]
fn the_fields_name_as_much_as_is_known_and_no_more() {
    let (waits, barrier) = (("trainer", "", COLLECTIVE), ("trainer", "", &COLLECTIVE[..1]));
    let (here, there) = (("trainer", "", &["a.py:1 in f"][..]), ("trainer", "", &["a.py:2 in f"][..]));
    let (stopped, stopped_too) =
        (("trainer", "stopped (pid 1)", &[][..]), ("trainer", "stopped (pid 2)", &[][..]));
    for (stacks, unanswered, machine, rank) in [
        (&[here, there, there, stopped][..], &[][..], Some(1), Some(3)),
        (&[barrier, waits, here, waits], &[], Some(1), Some(2)),
        (&[waits, waits, stopped, stopped_too], &[], Some(1), None),
        (&[waits, waits], &[1], Some(1), None),
        (&[here], &[], Some(0), Some(0)),
        (&[here, here, there, there], &[], None, None),
        (&[waits], &[], None, None),
    ] {
        let found = analyse(stacks, unanswered);
        assert_eq!((found.machine, found.process.map(|(_, rank)| rank)), (machine, rank), "{stacks:?}");
    }
}

#[test]
fn a_service_is_named_only_when_it_is_impaired() {
    let trainer = ("trainer", "", COLLECTIVE);
    let healthy = analyse(&[trainer, ("server", "", &["rpc.py:1 in recv"])], &[]);
    assert_eq!(healthy.summary, "every trainer is at train.py:20 in main");
    let stopped = analyse(&[trainer, ("server", "stopped", &[])], &[3]);
    assert!(stopped.summary.starts_with("machine 3 did not answer; server rank 1 (machine 0) is stopped;"));
}

/// A rank of a gloo group of `size`, on a machine of two. It has entered collective 7 if it has an `operation`.
fn member(rank: u32, size: u32, operation: Option<(&str, &str)>) -> Stack {
    let collective = |(name, size): (&str, &str)| Collective {
        number: 7,
        name: name.into(),
        size: size.into(),
        is_unusual: false,
    };
    let frames =
        if operation.is_some() { COLLECTIVE } else { &["data.py:41 in read_shard", "train.py:18 in main"] };
    let (entered, open) =
        (6 + u64::from(operation.is_some()), operation.map(collective).into_iter().collect());
    Stack {
        role: "trainer".into(),
        rank,
        frames: frames.iter().map(|frame| frame.to_string()).collect(),
        presence: Presence::Answered,
        groups: vec![Group {
            id: 1,
            size,
            entered,
            is_recorded: true,
            is_gloo: true,
            is_plain: true,
            is_exchanging: false,
            open,
        }],
        ..Stack::default()
    }
}

const REDUCES: Option<(&str, &str)> = Some(("all_reduce", "8 Float"));

fn look(stacks: impl IntoIterator<Item = Stack>) -> Look {
    let mut look = Look::default();
    stacks.into_iter().for_each(|stack| look.add(stack.rank / 2, stack));
    look
}

fn blamed(found: &Analysis) -> Option<u32> {
    found.process.as_ref().map(|(_, rank)| *rank)
}

#[test]
fn the_rank_that_has_not_entered_is_named_with_its_line() {
    let found = look((0..64).map(|rank| member(rank, 64, REDUCES.filter(|_| rank != 1)))).analyse(&[]);
    assert_eq!(
        found.summary,
        "ranks 0 and 2-63 wait in all_reduce 7; rank 1 (machine 0) has not entered it, and is at data.py:41 in read_shard"
    );
    assert!(found.deadlock.is_none() && found.has_waiters && blamed(&found) == Some(1));
}

#[test]
fn counters_tell_where_the_stacks_cannot() {
    let mut ranks = [member(0, 2, REDUCES), member(1, 2, None)];
    ranks[0].frames = vec!["train.py:20 in main".into()];
    assert_eq!(blamed(&look(ranks).analyse(&[])), Some(1));
    let mut unrecorded = [member(0, 2, None), member(1, 2, REDUCES)];
    unrecorded.iter_mut().for_each(|it| (it.groups[0].is_recorded, it.groups[0].open) = (false, Vec::new()));
    assert!(
        look(unrecorded)
            .analyse(&[])
            .summary
            .starts_with("rank 1 waits in collective 7; rank 0 (machine 0) has not")
    );
}

#[test]
fn the_cause_is_the_end_of_the_chain_of_waits() {
    let of = |id, stack: Stack| Group { id, ..stack.groups[0].clone() };
    let mut ranks = [0, 1, 2, 3].map(|rank| member(rank, 3, REDUCES.filter(|_| rank != 3)));
    ranks[2].groups = vec![of(1, member(2, 3, None)), of(2, member(2, 2, Some(("broadcast", "1 Int"))))];
    ranks[3].groups = vec![of(2, member(3, 2, None))];
    let found = look(ranks).analyse(&[]);
    assert_eq!(
        found.summary,
        "rank 2 waits in broadcast 7; rank 3 (machine 1) has not entered it, and is at data.py:41 in read_shard; \
         ranks 0 and 1 wait in other groups"
    );
    assert_eq!((found.machine, blamed(&found)), (Some(1), Some(3)));
}

#[test]
fn in_a_circle_of_waits_the_rank_that_left_its_routine_is_blamed() {
    let mut ranks = [member(0, 2, REDUCES), member(1, 2, None)];
    let [mut ahead, behind] = ranks.clone().map(|it| Group { id: 2, ..it.groups[0].clone() });
    ahead.open[0].is_unusual = true;
    ranks[0].groups.push(behind);
    ranks[1].groups.push(ahead);
    ranks[1].frames = ranks[0].frames.clone();
    let found = look(ranks).analyse(&[]);
    assert!(found.summary.starts_with("rank 0 waits in all_reduce 7 for rank 1; rank 1 waits in"));
    assert!(found.deadlock.is_none() && blamed(&found) == Some(1));
}

#[test]
fn without_torchs_records_different_collectives_are_named_and_prove_nothing() {
    let mut ranks = [member(0, 2, REDUCES), member(1, 2, REDUCES)];
    ranks.iter_mut().for_each(|rank| rank.groups[0].is_recorded = false);
    let extra = &mut ranks[1].groups[0].open[0];
    (extra.name, extra.size, extra.is_unusual) = ("barrier".into(), String::new(), true);
    let found = look(ranks).analyse(&[]);
    assert!(found.summary.starts_with("rank 1 (machine 0) is in barrier 7"), "{}", found.summary);
    assert!(found.deadlock.is_none() && blamed(&found) == Some(1));
}

#[test]
fn an_awaited_rank_that_is_held_up_in_its_exit_is_blamed() {
    let frames = vec!["/site-packages/dgl/distributed/dist_context.py:385 in exit_client".into()];
    let found = look([member(0, 2, REDUCES), Stack { frames, ..member(1, 2, None) }]).analyse(&[]);
    assert!(
        found.summary.contains("has not entered it, and is finished, but held up at dgl/"),
        "{}",
        found.summary
    );
    assert_eq!(blamed(&found), Some(1));
}

#[test]
fn a_rank_whose_collective_has_failed_still_shows_whom_it_waited_for() {
    let failed = Stack { presence: Presence::Failed, ..member(0, 2, REDUCES) };
    let found = look([failed, Stack { presence: Presence::Exited, ..member(1, 2, None) }]).analyse(&[]);
    assert_eq!(
        found.summary,
        "rank 0 waits in all_reduce 7; rank 1 (machine 0) has finished without entering it"
    );
}

#[test]
fn under_a_framework_the_first_frame_that_differs_is_shown_and_a_loaders_worker_is_followed() {
    let under_trainer = |mut stack: Stack, line: u32| {
        let inner = (0..20).map(|depth| format!("/site-packages/inner.py:{line}{depth} in f"));
        let outer = [format!("/site-packages/trainer.py:{line} in loop"), "train.py:9 in <module>".into()];
        stack.frames = inner.chain(outer).collect();
        stack
    };
    let mut ranks = [under_trainer(member(0, 2, REDUCES), 100), under_trainer(member(1, 2, None), 200)];
    let found = look(ranks.clone()).analyse(&[]);
    assert!(found.summary.ends_with("is at trainer.py:200 in loop"), "{}", found.summary);
    assert!(
        found.detail.contains("...\n    /site-packages/trainer.py:200 in loop\n    train.py:9"),
        "{}",
        found.detail
    );
    ranks[1].worker_frames = vec!["data.py:5 in __getitem__".into()];
    assert!(look(ranks).analyse(&[]).summary.ends_with("whose worker is at data.py:5 in __getitem__"));
}

#[test]
fn a_deadlock_names_both_operations_and_blames_the_rank_that_left_its_routine() {
    let mut ranks = [member(0, 2, REDUCES), member(1, 2, Some(("barrier", "")))];
    assert_eq!(blamed(&look(ranks.clone()).analyse(&[])), None);
    ranks[1].groups[0].open[0].is_unusual = true;
    let found = look(ranks).analyse(&[]);
    assert_eq!(
        found.deadlock.as_ref().unwrap().summary,
        "rank 1 (machine 0) is in barrier 7, at train.py:20 in main; \
         rank 0 (machine 0) is in all_reduce 7 (8 Float), at train.py:20 in main"
    );
    assert_eq!(blamed(&found), Some(1));
    let sizes = (0..4)
        .map(|rank| member(rank, 4, Some(("all_reduce", if rank == 2 { "9 Float" } else { "8 Float" }))));
    assert_eq!(blamed(&look(sizes).analyse(&[])), Some(2));
}

#[test]
fn a_rank_that_has_finished_without_entering_is_a_deadlock() {
    let found = look([member(0, 2, REDUCES), Stack { presence: Presence::Exited, ..member(1, 2, None) }])
        .analyse(&[]);
    assert_eq!(
        found.summary,
        "rank 0 waits in all_reduce 7 (8 Float); rank 1 (machine 0) has finished without entering it"
    );
    assert!(found.deadlock.is_some() && blamed(&found) == Some(1));
}

#[test]
fn anything_short_of_proof_is_no_deadlock() {
    let doubts: [fn(&mut Stack); 6] = [
        |it| it.groups[0].is_plain = false,
        |it| it.groups[0].size = 3,
        |it| it.groups[0].id = 2,
        |it| it.presence = Presence::Silent,
        |it| it.condition = "stopped".into(),
        |it| it.groups[0].open[0].number = 8,
    ];
    for (index, doubt) in doubts.into_iter().enumerate() {
        let mut other = member(1, 2, Some(("barrier", "")));
        doubt(&mut other);
        assert!(look([member(0, 2, REDUCES), other]).analyse(&[]).deadlock.is_none(), "{index}");
    }
    let uneven = ["8 Float", "9 Float"]
        .into_iter()
        .zip(0..)
        .map(|(size, rank)| member(rank, 2, Some(("all_to_all", size))));
    assert!(look(uneven).analyse(&[]).deadlock.is_none());
}

#[test]
fn only_the_awaited_rank_need_be_idle() {
    let idle = |rank: u32| {
        let ranks =
            [member(0, 2, REDUCES), member(1, 2, None)].map(|it| Stack { is_idle: it.rank == rank, ..it });
        look(ranks).analyse(&[]).idle_machines
    };
    assert_eq!((idle(0), idle(1)), (None, Some([(0, 1)].into())));
}

#[test]
fn after_an_abort_a_survivor_is_blamed_only_if_its_collective_was_out_of_line() {
    let survivor =
        |rank, size| Stack { presence: Presence::Failed, ..member(rank, 4, Some(("all_reduce", size))) };
    let blamed = |stacks: &[Stack]| look(stacks.to_vec()).mismatch().map(|it| (it.rank, it.summary));
    assert_eq!(blamed(&[survivor(0, "8 Float"), survivor(1, "8 Float")]), None);
    assert_eq!(
        blamed(&[survivor(0, "8 Float"), survivor(1, "9 Float"), survivor(2, "8 Float")]),
        Some((
            1,
            "rank 1 entered all_reduce 7 (9 Float), and ranks 0 and 2 entered all_reduce 7 (8 Float)".into()
        ))
    );
    let mut alone = survivor(1, "9 Float");
    assert_eq!(blamed(&[alone.clone()]), None);
    alone.groups[0].open[0].is_unusual = true;
    let aborted = Stack { presence: Presence::Silent, ..member(0, 4, None) };
    assert_eq!(blamed(&[aborted, alone]).unwrap().0, 1);
}

#[test]
fn a_stuck_rank_is_found_among_more_stacks_than_are_kept_whole() {
    let stack = |rank| {
        let mut stack = member(rank, 3000, REDUCES.filter(|_| rank != 2999));
        stack.frames.push(format!("main.py:{rank} in <module>"));
        stack
    };
    assert!(look((0..3000).map(stack)).analyse(&[]).summary.ends_with("and is at data.py:41 in read_shard"));
}

fn on_gpu(mut stack: Stack, frames: &[&str]) -> Stack {
    (stack.groups[0].is_gloo, stack.frames) = (false, frames.iter().map(|it| it.to_string()).collect());
    stack
}

#[test]
fn a_stage_that_receives_on_a_gpu_is_not_the_culprit_and_may_spin() {
    let stuck = Stack { is_idle: true, ..on_gpu(member(0, 3, None), &["train.py:7 in load"]) };
    let mut receives = on_gpu(member(1, 3, None), &["train.py:9 in stage"]);
    receives.groups[0].is_exchanging = true;
    let last = on_gpu(member(2, 3, REDUCES), &["train.py:11 in stage"]);
    for stacks in [vec![stuck.clone(), receives.clone(), last], vec![stuck, receives]] {
        let found = look(stacks).analyse(&[]);
        assert_eq!((blamed(&found), found.idle_machines), (Some(0), Some([(0, 1)].into())));
    }
}

#[test]
fn a_rank_in_its_backward_pass_with_no_open_collective_is_no_victim() {
    let backward = ["/lib/python3/torch/autograd/graph.py:1 in _engine_run_backward", "train.py:20 in main"];
    let stuck = Stack { is_idle: true, ..on_gpu(member(1, 2, None), &backward) };
    let found = look([on_gpu(member(0, 2, REDUCES), &backward), stuck]).analyse(&[]);
    assert_eq!((blamed(&found), found.idle_machines), (Some(1), Some([(0, 1)].into())));
}

#[test]
fn without_nccls_records_the_rank_whose_counter_is_behind_is_blamed() {
    let found = look([(0, 7, "a.py:1 in f"), (1, 6, "a.py:2 in f")].map(|(rank, entered, frame)| {
        let mut stack = on_gpu(member(rank, 2, None), &[frame]);
        (stack.groups[0].is_recorded, stack.groups[0].entered) = (false, entered);
        stack
    }));
    assert_eq!(blamed(&found.analyse(&[])), Some(1));
}

#[test]
fn where_every_gpu_has_entered_the_collective_no_rank_is_singled_out() {
    let stack = |(rank, frame)| Stack { is_quiet: true, ..on_gpu(member(rank, 3, REDUCES), &[frame]) };
    let found = look([(0, "a.py:1 in f"), (1, "a.py:2 in f"), (2, "a.py:2 in f")].map(stack)).analyse(&[]);
    assert!(found.summary.contains("a GPU or the link between them is stuck"), "{}", found.summary);
    assert_eq!((found.machine, found.idle_machines), (None, Some([(0, 2), (1, 1)].into())));
}
