//! Settings from flags and variables, with every mistake reported together.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;

use clap::{Arg, ArgAction, ArgMatches};
use paceline_model::text;

/// An environment as a value, so that nothing but `main` reads the process's own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Env(BTreeMap<OsString, OsString>);

impl Env {
    /// Templates leave variables empty or padded, and empty means unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        let value = self.raw(name)?.to_str()?.trim_matches(is_padding);
        Some(value).filter(|value| !value.is_empty())
    }

    pub fn raw(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(OsStr::new(name));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.0.iter()
    }
}

impl<K: Into<OsString>, V: Into<OsString>> FromIterator<(K, V)> for Env {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

/// White space, or the byte order mark that some editors begin a file with.
pub fn is_padding(c: char) -> bool {
    c.is_whitespace() || c == '\u{feff}'
}

/// A flag, which is also the variable `PACELINE_<NAME>`.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub name: &'static str,
    /// Empty for a switch, and in brackets if the value may be left out.
    pub value_name: &'static str,
    /// Empty for none.
    pub default: &'static str,
    pub help: &'static str,
}

/// Declares settings as constants, and a list of them all.
#[macro_export]
macro_rules! settings {
    ($vis:vis $list:ident { $($id:ident: $name:literal $value:literal $(= $default:literal)?, $help:literal;)+ }) => {
        $($vis const $id: $crate::settings::Setting = $crate::settings::Setting {
            name: $name,
            value_name: $value,
            default: concat!($($default)?),
            help: $help,
        };)+
        $vis const $list: &[$crate::settings::Setting] = &[$($id),+];
    };
}

impl Setting {
    pub fn variable(&self) -> String {
        format!("PACELINE_{}", self.name.to_uppercase().replace('-', "_"))
    }

    /// Values stay text here: clap would stop at the first bad one.
    pub fn arg(&self) -> Arg {
        let help = match self.default {
            "" => self.help.to_owned(),
            default => format!("{} [default: {default}]", self.help),
        };
        let arg = Arg::new(self.name).long(self.name).help(help).action(ArgAction::Append);
        match self.value_name {
            "" => arg.value_name("BOOL").num_args(0..=1).require_equals(true).default_missing_value("true"),
            optional if optional.starts_with('[') => arg
                .value_name(optional.trim_matches(['[', ']']))
                .num_args(0..=1)
                .default_missing_value("true"),
            // A script's arguments are mostly options themselves.
            name if self.name.ends_with("-args") => arg.value_name(name).allow_hyphen_values(true),
            name => arg.value_name(name).allow_negative_numbers(true),
        }
    }
}

/// A value, and the flag or variable that gave it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sourced<T> {
    pub value: T,
    pub origin: String,
}

impl<T> Sourced<T> {
    pub fn new(value: T, origin: impl Into<String>) -> Self {
        Self { value, origin: origin.into() }
    }
}

impl<T: fmt::Display> fmt::Display for Sourced<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.value, self.origin)
    }
}

pub trait Parser<T>: Fn(&str) -> Result<T, String> {}
impl<T, F: Fn(&str) -> Result<T, String>> Parser<T> for F {}

pub struct Reader<'a> {
    flags: &'a ArgMatches,
    env: &'a Env,
    mistakes: Vec<String>,
}

impl<'a> Reader<'a> {
    pub fn new(flags: &'a ArgMatches, env: &'a Env) -> Self {
        Self { flags, env, mistakes: Vec::new() }
    }

    /// What `read` makes of the settings, or all their mistakes.
    pub fn read<T>(
        flags: &'a ArgMatches,
        env: &'a Env,
        read: impl FnOnce(&mut Self) -> T,
    ) -> Result<T, String> {
        let mut reader = Self::new(flags, env);
        let value = read(&mut reader);
        reader.finish().map(|()| value)
    }

    pub fn env(&self) -> &'a Env {
        self.env
    }

    fn flag_values(&self, setting: Setting) -> impl Iterator<Item = &'a String> + use<'a> {
        self.flags.try_get_many::<String>(setting.name).ok().flatten().into_iter().flatten()
    }

    /// The last flag, else the variable.
    fn given(&self, setting: Setting) -> Option<Sourced<&'a str>> {
        let flag = self.flag_values(setting).last();
        let flag =
            flag.map(|value| Sourced::new(value.trim_matches(is_padding), format!("--{}", setting.name)));
        let variable = setting.variable();
        flag.or_else(|| Some(Sourced::new(self.env.get(&variable)?, variable)))
    }

    /// Whether the user gave this setting, be it well or badly.
    pub fn has(&self, setting: Setting) -> bool {
        self.given(setting).is_some()
    }

    /// Variables are often set for many jobs at once, and a flag is meant for this one.
    pub fn has_flag(&self, setting: Setting) -> bool {
        self.flag_values(setting).next().is_some()
    }

    /// The setting as the user gave it, with no default.
    pub fn sourced<T>(&mut self, setting: Setting, parse: impl Parser<T>) -> Option<Sourced<T>> {
        self.check(self.given(setting)?, parse)
    }

    pub fn get<T>(&mut self, setting: Setting, parse: impl Parser<T>) -> Option<T> {
        let given = self.sourced(setting, &parse).map(|given| given.value);
        given.or_else(|| {
            Some(setting.default).filter(|default| !default.is_empty()).and_then(|d| parse(d).ok())
        })
    }

    /// For a setting that may be repeated: every flag, else the variable.
    pub fn each<T>(&mut self, setting: Setting, parse: impl Parser<T>) -> Vec<T> {
        if !self.has_flag(setting) {
            return self.get(setting, parse).into_iter().collect();
        }
        let given =
            self.flag_values(setting).map(|value| Sourced::new(&**value, format!("--{}", setting.name)));
        given.filter_map(|given| Some(self.check(given, &parse)?.value)).collect()
    }

    /// For a setting with a default, or a switch.
    pub fn value<T: Default>(&mut self, setting: Setting, parse: impl Parser<T>) -> T {
        self.get(setting, parse).unwrap_or_default()
    }

    /// The setting, else a variable that is not ours.
    pub fn or_variable<T>(
        &mut self,
        setting: Setting,
        name: &str,
        parse: impl Parser<T>,
    ) -> Option<Sourced<T>> {
        if self.has(setting) { self.sourced(setting, parse) } else { self.variable(name, parse) }
    }

    pub fn variable<T>(&mut self, name: &str, parse: impl Parser<T>) -> Option<Sourced<T>> {
        self.check(Sourced::new(self.env.get(name)?, name), parse)
    }

    fn check<T>(
        &mut self,
        Sourced { value, origin }: Sourced<&str>,
        parse: impl Parser<T>,
    ) -> Option<Sourced<T>> {
        let parsed = parse(value)
            .map_err(|why| self.mistake(format!("{origin} is \"{}\": {why}", text::line(value, 200))));
        Some(Sourced { value: parsed.ok()?, origin })
    }

    pub fn mistake(&mut self, text: impl Into<String>) {
        // Two readers of one setting find the same mistake.
        let text = text.into();
        if !self.mistakes.contains(&text) {
            self.mistakes.push(text);
        }
    }

    pub fn mistakes_so_far(&self) -> usize {
        self.mistakes.len()
    }

    pub fn finish(self) -> Result<(), String> {
        match self.mistakes.as_slice() {
            [] => Ok(()),
            [only] => Err(only.clone()),
            all => Err(format!("{} settings are wrong:\n  - {}", all.len(), all.join("\n  - "))),
        }
    }
}
