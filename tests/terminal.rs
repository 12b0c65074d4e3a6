//! Progress bars and the debugger, on a real terminal.

use crate::harness::*;

const SCRIPT: &str = "
import os, sys, time
for percent in range(0, 101, 25):
    print(f'\\r{percent}% done', end='', file=sys.stderr, flush=True)
    time.sleep(0.01)
print(file=sys.stderr)
answer = 40 + int(os.environ['RANK'])
breakpoint()
print('went', 'on')  # Apart, or pdb's listing of this line would pass for its output.
";

/// Answers each rank's prompt when that shows, and gives what stays on the screen.
fn screen(launcher: &str, ranks: usize) -> Vec<String> {
    let job = Job::new(1);
    job.write("train.py", SCRIPT);
    let typing = format!(
        r#"prompt_after() {{
            until [ "$(grep -ac "$1" "$TMPDIR/log")" -ge "$2" ] && tail -n 1 "$TMPDIR/log" | grep -aq '(Pdb) $'
            do sleep 0.02; done
        }}
        for rank in $(seq {ranks}); do
            prompt_after 'went on' $((rank - 1)); echo '!print("answer", answer)'
            prompt_after 'answer 4' "$rank"; echo continue
        done; until [ -e end ]; do sleep 0.02; done"#
    );
    let on_a_terminal = "python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])'";
    let line = format!("({typing}) | {{ {on_a_terminal} {launcher} -- python3 train.py; touch end; }}");
    let log = job.start(job.on_host(0, "bash").args(["-c", &line])).ends(0, &["the job succeeded"]);
    log.lines().map(|line| line.rsplit("\r\x1b[K").next().unwrap().trim_end().into()).collect()
}

#[test]
fn a_bar_keeps_to_one_line_and_each_rank_has_its_prompt_in_turn() {
    for (launcher, marks) in [
        (format!("{AGENT} run --procs 2"), ["", ""]),
        (format!("{PACELINE} local --machines 2"), ["m0 ", "m1 "]),
    ] {
        let screen = screen(&launcher, 2);
        for (rank, mark) in marks.iter().enumerate() {
            let own = |text: &str| {
                screen.iter().filter(|line| line.ends_with(&format!("{mark}[trainer {rank}] {text}"))).count()
            };
            assert_eq!(
                [own("100% done"), own(&format!("answer 4{rank}")), own("50% done")],
                [1, 1, 0],
                "{screen:#?}"
            );
        }
    }
}

#[test]
fn a_prompt_shows_in_a_pipe_too() {
    let job = Job::new(1).python("breakpoint()\nprint('went on')");
    let typing = r#"(until grep -q '(Pdb)' "$TMPDIR/log"; do sleep 0.02; done; echo continue) | "$@""#;
    job.wrapped_agent(0, typing).ends(0, &["[trainer 0] went on"]);
}
