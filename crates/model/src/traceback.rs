//! Makes a traceback fit. Its frames say where to look, so its messages give way first.

/// Of one line of source, or of one message however little room there is.
const LEAST_BYTES: usize = 400;
/// Python prints a frame's source under it, with a line of carets.
const LINES_UNDER_A_FRAME: usize = 3;

/// At most `max` bytes of it, or of any other text.
pub fn shortened(traceback: &str, max: usize) -> String {
    if traceback.len() <= max {
        return traceback.into();
    }
    let parts = parts(traceback);
    let frames: usize = parts.iter().filter(|(is_frame, _)| *is_frame).map(|(_, text)| text.len()).sum();
    let long = parts.iter().filter(|(is_frame, text)| !is_frame && text.len() > LEAST_BYTES).count();
    let short = parts.iter().filter(|(is_frame, text)| !is_frame && text.len() <= LEAST_BYTES);
    let room = max.saturating_sub(frames + short.map(|(_, text)| text.len()).sum::<usize>());
    let share = (room / long.max(1)).max(LEAST_BYTES);
    let fitted = parts.iter().map(|(is_frame, text)| match is_frame {
        true => text.clone(),
        false => without_middle(text, share, share / 2),
    });
    // The innermost frames come last.
    without_middle(&String::from_iter(fitted), max, max / 4)
}

/// Runs of frames, and the messages between them. A message may quote a worker's frames.
fn parts(traceback: &str) -> Vec<(bool, String)> {
    let (mut parts, mut under) = (Vec::<(bool, String)>::new(), 0);
    for line in traceback.split_inclusive('\n') {
        // An exception group has a margin.
        let words = line.trim_start_matches([' ', '|']);
        let is_indented = line.len() >= words.len() + 4;
        under = match words.starts_with("File \"") {
            true => LINES_UNDER_A_FRAME + 1,
            false if is_indented => under.saturating_sub(1),
            false => 0,
        };
        let is_frame = under > 0;
        let line = if is_frame { without_middle(line, LEAST_BYTES, LEAST_BYTES / 2) } else { line.into() };
        match parts.last_mut().filter(|(other, _)| *other == is_frame) {
            Some((_, text)) => *text += &line,
            None => parts.push((is_frame, line)),
        }
    }
    parts
}

/// Keeps up to `head` bytes of the beginning, and as much of the end as then fits.
fn without_middle(text: &str, max: usize, head: usize) -> String {
    const GAP: &str = " [...] ";
    if text.len() <= max {
        return text.into();
    }
    let Some(room) = max.checked_sub(GAP.len()) else { return String::new() };
    let head = head.min(room);
    let beginning = (0..=head).rev().find_map(|end| text.get(..end)).unwrap_or_default();
    let end = (text.len() - (room - head)..).find_map(|start| text.get(start..)).unwrap_or_default();
    [beginning, GAP, end].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames(file: &str, count: usize) -> String {
        let frame = |line| format!("  File \"{file}\", line {line}, in f\n    f(x)\n    ^^^^\n");
        format!("Traceback (most recent call last):\n{}", String::from_iter((0..count).map(frame)))
    }

    #[test]
    fn a_long_message_gives_way_to_every_frame() {
        let (outer, inner) = (frames("train.py", 20), frames("data.py", 5));
        for filler in ["x", "\tkey\n", "        [0.1, 0.2],\n", "é"] {
            let long = format!("ValueError: begins\n{}ends", filler.repeat(20_000));
            for whole in [
                format!("{outer}{long}"),
                format!("{inner}{long}\n\nDuring handling, another occurred:\n\n{outer}{long}"),
                format!("{outer}ValueError: Caught in a worker.\nOriginal {inner}{long}"),
            ] {
                let short = shortened(&whole, 4000);
                assert!((3900..=4000).contains(&short.len()), "{short}");
                assert_eq!(short.matches("    f(x)\n").count(), whole.matches("    f(x)\n").count());
                assert!(short.contains("ValueError: begins") && short.ends_with("ends"), "{short}");
            }
        }
    }

    #[test]
    fn of_too_many_frames_the_outermost_and_the_innermost_stay() {
        let short = shortened(&format!("{}E: {}", frames("a.py", 1000), "x".repeat(9000)), 4000);
        assert!(
            short.len() <= 4000 && ["line 0,", "line 999,", "E: xxx"].iter().all(|it| short.contains(it))
        );
    }

    #[test]
    fn any_text_fits_any_room() {
        let (mut rng, pieces) = (fastrand::Rng::with_seed(1), ["  File \"", "\n", "    ", "é", "word", "|"]);
        for _ in 0..2000 {
            let text = String::from_iter((0..rng.usize(..600)).filter_map(|_| rng.choice(pieces)));
            let max = rng.usize(..900);
            assert!(shortened(&text, max).len() <= max);
        }
    }
}
