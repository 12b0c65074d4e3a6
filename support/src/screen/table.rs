//! Columns, and colour that does not disturb their widths.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Faint,
    Good,
    Wary,
    Bad,
}

impl Tone {
    /// For the page's style sheet.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain | Self::Faint => "plain",
            Self::Good => "good",
            Self::Wary => "wary",
            Self::Bad => "bad",
        }
    }
}

/// Lines for a screen. Much of their text came from other machines, so all of it is cleaned.
pub(super) struct Lines {
    has_colour: bool,
    pub text: String,
}

impl Lines {
    pub(super) fn new(has_colour: bool) -> Self {
        Self { has_colour, text: String::new() }
    }

    pub(super) fn add(&mut self, tone: Tone, line: &str) {
        let line = paceline_model::text::line(line.trim_end(), usize::MAX);
        let code = match tone {
            _ if !self.has_colour => None,
            Tone::Plain => None,
            Tone::Faint => Some(2),
            Tone::Good => Some(32),
            Tone::Wary => Some(33),
            Tone::Bad => Some(31),
        };
        self.text += &code.map_or(format!("{line}\n"), |code| format!("\x1b[{code}m{line}\x1b[0m\n"));
    }

    pub(super) fn gap(&mut self) {
        self.text.push('\n');
    }

    /// A column in which no row has anything is left out.
    pub(super) fn table(
        &mut self,
        heading: impl IntoIterator<Item: Into<String>>,
        rows: &[(Tone, impl AsRef<[String]>)],
    ) {
        let heading = Vec::<String>::from_iter(heading.into_iter().map(Into::into));
        let rows = Vec::from_iter(rows.iter().map(|(tone, row)| (*tone, row.as_ref())));
        let width = |(column, title): (usize, &String)| {
            let widest =
                rows.iter().filter_map(|(_, row)| row.get(column)).map(|cell| cell.chars().count()).max();
            widest.filter(|widest| *widest > 0).map(|widest| widest.max(title.len()))
        };
        let widths: Vec<_> = heading.iter().enumerate().map(width).collect();
        for (tone, row) in rows.first().map(|_| (Tone::Faint, &*heading)).iter().chain(&rows) {
            let cells =
                row.iter().zip(&widths).filter_map(|(cell, width)| Some(format!("{cell:0$}  ", (*width)?)));
            self.add(*tone, &cells.collect::<String>());
        }
    }
}
