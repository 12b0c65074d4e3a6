//! How many machines take part, and how many stand by.

use paceline_model::{Size, limits};

use crate::options::{MACHINES, MACHINES_STEP, SPARES};
use crate::parse;
use crate::settings::{Reader, Sourced};

/// What the user said of the size.
pub(crate) struct RequestedSize {
    /// The least and the most, without the spares.
    machines: Option<Sourced<(u32, u32)>>,
    spares: u32,
    step: u32,
}

impl RequestedSize {
    pub(crate) fn read(reader: &mut Reader, given: Option<Sourced<(u32, u32)>>) -> Self {
        Self {
            machines: given.or_else(|| reader.sourced(MACHINES, parse::machines)),
            spares: reader.value(SPARES, parse::number(0..=limits::MACHINES - 1)),
            step: reader.value(MACHINES_STEP, parse::number(1..=limits::MACHINES)).max(1),
        }
    }

    pub(crate) fn pods(&self) -> Option<u32> {
        self.machines.as_ref().map(|machines| machines.value.1 + self.spares)
    }

    /// `pods` and `least` are the platform's, which count the spares too. With no origin, nobody gave a size.
    pub(crate) fn settle(
        self,
        reader: &mut Reader,
        pods: Option<Sourced<u32>>,
        least: Option<u32>,
    ) -> (Size, Option<String>) {
        let Self { machines, spares, step } = self;
        let by_platform = || {
            let Sourced { value: pods, origin } = pods?;
            if pods <= spares {
                reader.mistake(format!("{origin} gives {pods} pod(s), and --spares {spares} leaves none to train; the count includes the spares"));
            }
            let most = pods.saturating_sub(spares).max(1);
            Some(Sourced::new((least.map_or(most, |least| least.min(most)), most), origin))
        };
        let machines = machines.or_else(by_platform);
        let (least, most) = machines.as_ref().map_or((1, 1), |machines| machines.value);
        let size = Size { least, most, step, spares };
        if size.fit(most).is_none() {
            reader.mistake(format!(
                "--machines-step is {step}, and no multiple of it fits the size {}",
                size.range()
            ));
        }
        if size.pods() > limits::MACHINES {
            reader.mistake(format!("a job has at most {} machines, spares included", limits::MACHINES));
        }
        (size, machines.map(|machines| machines.origin))
    }
}
