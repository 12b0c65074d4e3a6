//! The options for restarts that lose little: `--auto-resume`, what it implies, and `--resume-args`.

use std::path::Path;

use paceline_model::saving::{self, SaveEvery};

use crate::config::Config;
use crate::options::{AUTO_RESUME, CHECKPOINT_DIR, RESUME_ARGS, SAVE_EVERY, WARM};
use crate::process::{Plan, Role};
use crate::settings::Reader;
use crate::warm::Warm;
use crate::{parse, python};

const FORGETS: &str = "without --checkpoint-dir, --resume-args knows only the checkpoints that this run's agents have \
                       seen, so a new run or the loss of rank 0's machine starts over";

fn save_every(value: &str) -> Result<SaveEvery, String> {
    if value.eq_ignore_ascii_case("auto") {
        return Ok(SaveEvery::Auto);
    }
    let interval = parse::or_off(parse::duration_from(saving::SHORTEST_INTERVAL))(value);
    Ok(interval.map_err(|why| format!("{why}; or auto, or off"))?.map_or(SaveEvery::Off, SaveEvery::Interval))
}

fn words(value: &str) -> Result<Vec<String>, String> {
    shlex::split(value).filter(|it| !it.is_empty()).ok_or("expected words, with each quote closed".into())
}

impl Config {
    pub(crate) fn read_resuming(&mut self, reader: &mut Reader) {
        self.auto_resume = reader.value(AUTO_RESUME, parse::switch);
        let every = reader.get(SAVE_EVERY, save_every).or(self.auto_resume.then_some(SaveEvery::Auto));
        (self.times_saves, self.policy.save_every) = (every.is_some(), every.unwrap_or_default());
        let saving =
            [("--auto-resume", self.auto_resume), ("--save-every", self.policy.save_every != SaveEvery::Off)];
        if let Some((option, _)) = saving.into_iter().find(|(_, is_on)| *is_on) {
            if !self.python_hook {
                reader.mistake(format!("{option} needs the hook that --no-python-hook leaves out"));
            }
            if self.is_independent {
                reader.mistake(format!(
                    "{option} has all ranks save at one step, so it does not go with --independent"
                ));
            }
        }
        self.needs.settings.extend(self.auto_resume.then(|| ("--auto-resume", "set".into())));
        self.read_resume_args(reader);
    }

    fn read_resume_args(&mut self, reader: &mut Reader) {
        let Some(words) = reader.get(RESUME_ARGS, words) else { return };
        let command = &self.workload.command;
        let is_a_line = python::program(command).ends_with("sh")
            && command.len() == 3
            && command
                .get(1)
                .and_then(|it| it.to_str())
                .is_some_and(|it| it.starts_with('-') && it.ends_with('c'));
        if is_a_line {
            reader.mistake("the shell would not pass --resume-args on; give the command without it, or end its line with \"$@\" and add the word sh");
        }
        if !reader.has(CHECKPOINT_DIR) {
            match self.python_hook {
                true => self.needs.warnings.push(FORGETS.into()),
                false => reader.mistake("with --no-python-hook, --resume-args needs --checkpoint-dir"),
            }
        }
        self.needs.settings.push(("--resume-args", "set".into()));
        self.resume_args = words;
    }

    pub(crate) fn read_warm(&mut self, reader: &mut Reader) -> Option<Warm> {
        let warmable = self.workload.check_warmable();
        let given = reader.get(WARM, |value| match Warm::parse(value)? {
            _ if value.eq_ignore_ascii_case("off") => Ok(None),
            _ if !self.python_hook => Err("it needs the hook that --no-python-hook leaves out".into()),
            Warm::Auto => Ok(Some(Warm::Auto)),
            modules => warmable.clone().map(|()| Some(modules)),
        });
        // A platform may set it for all its jobs.
        if let (Some(Some(_)), Err(why)) = (&given, &warmable) {
            self.needs.warnings.push(format!("--warm auto imports nothing, so restarts are cold: {why}"));
        }
        given.unwrap_or(self.auto_resume.then_some(Warm::Auto)).filter(|_| warmable.is_ok())
    }

    /// Adds `--resume-args` to the trainers' commands, and gives the checkpoint's path as they have it.
    pub fn resume(&self, plan: &mut Plan, path: &str) -> Option<String> {
        let folder = self.checkpoints.as_ref().and_then(|it| std::path::absolute(&it.folder).ok());
        let path = folder.as_deref().unwrap_or(Path::new("")).join(path).display().to_string();
        for process in plan.processes.iter_mut().filter(|it| it.role == Role::Trainer) {
            let mut variables = process.variables.clone();
            variables.set("CHECKPOINT", &path);
            process.command.extend(self.resume_args.iter().map(|word| variables.expand(word.as_ref())));
        }
        (!self.resume_args.is_empty()).then_some(path)
    }
}
